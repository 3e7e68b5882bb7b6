// Reads the images that a user attaches, and shows them.

import { actionButton, element } from "./dom.js";

const SERVER_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_FILE_BYTES = 64 * 2 ** 20;
/** Every turn sends all of a chat's images again, so larger ones are made smaller. */
const KEPT_BYTES = 1.5 * 2 ** 20;
/** Models keep no more of an image than this by default. */
const KEPT_PIXELS = 2 ** 22;

/** A file's `name`, and a data `url` in a format that the server takes. */
export async function readImage(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} has over 64 MiB. Scale it down first.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read. Use PNG, JPEG, WebP or GIF.`);
  });
  const scale = Math.min(1, Math.sqrt(KEPT_PIXELS / (bitmap.width * bitmap.height)));
  const canStay = scale === 1 && file.size <= KEPT_BYTES && SERVER_TYPES.includes(file.type);
  const url = canStay ? await dataUrlOf(file) : jpegOf(bitmap, scale);
  bitmap.close();
  return { name: file.name, url };
}

export function picture({ name, url }) {
  return element("img", { src: url, alt: name });
}

/** A picture with a button, whose action is `removeImage` and whose value is the image's id. */
export function removablePicture(image) {
  const button = actionButton("removeImage", "Remove", { value: image.id, "aria-label": `Remove ${image.name}` });
  return element("div", {}, picture(image), button);
}

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function jpegOf(bitmap, scale) {
  const width = Math.max(1, Math.floor(bitmap.width * scale));
  const height = Math.max(1, Math.floor(bitmap.height * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // What is transparent would otherwise be black.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
