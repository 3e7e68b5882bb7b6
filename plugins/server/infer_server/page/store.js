// Keeps records in IndexedDB, and tells the page's other tabs what has changed.
//
// This is stored data. A change to the tables or their records needs a new VERSION, a step in `upgrade`, and a new
// sample in tests/compatibility/samples.

const NAME = "infer";
const VERSION = 1;
const TABLES = ["chats", "messages", "images", "preferences"];
/** The tables whose records have a `chat`, and go when it does. */
const CHAT_CONTENTS = ["messages", "images"];
const RETRY_MS = 3000;

export class Store {
  /** Called with a table, an id and a record that another tab has written. A deleted record is null. */
  onChange = () => {};
  #onProblem;
  #database = null;
  #channel = new BroadcastChannel(NAME);
  /** The changes that are not yet known to be written, by table and id. */
  #unsaved = new Map();
  #isWriteDue = false;
  #hasFailed = false;

  /** `onProblem` is called with the reason why changes are not being saved, and with "" once they are again. */
  constructor(onProblem) {
    this.#onProblem = onProblem;
    this.#channel.onmessage = ({ data: changes }) => {
      for (const { table, id, record } of changes) {
        if (!this.#unsaved.has(`${table}/${id}`)) this.onChange(table, id, record);
      }
    };
  }

  /** Whether closing the page would lose changes that could not be written. */
  get isBehind() {
    return this.#hasFailed && this.#unsaved.size > 0;
  }

  /** If this fails, the page still works, and says that it saves nothing. */
  async open() {
    try {
      const opening = indexedDB.open(NAME, VERSION);
      opening.onupgradeneeded = event => upgrade(opening.result, event.oldVersion);
      this.#database = await resultOf(opening);
      this.#database.onversionchange = () => {
        this.#database.close();
        this.#database = null;
        this.#fail(new DOMException("", "VersionError"));
      };
    } catch (error) {
      this.#fail(error);
    }
  }

  /** All the records of a table, or those of one chat. */
  async read(table, chat = null) {
    if (!this.#database) return [];
    try {
      const records = this.#database.transaction(table).objectStore(table);
      return await resultOf(chat === null ? records.getAll() : records.index("chat").getAll(chat));
    } catch (error) {
      this.#onProblem(`The browser could not read your saved chats (${error.name}). Reload the page.`);
      return [];
    }
  }

  put(table, record) {
    this.#queue({ table, id: record.id, record });
  }

  remove(table, id) {
    this.#queue({ table, id, record: null });
  }

  /** This has its own transaction, since it must succeed while the store is too full for the other changes. */
  async removeChat(id) {
    for (const [key, change] of this.#unsaved) {
      if (change.id === id || change.record?.chat === id) this.#unsaved.delete(key);
    }
    const isRemoved = await this.#transact(transaction => {
      transaction.objectStore("chats").delete(id);
      for (const records of CHAT_CONTENTS.map(table => transaction.objectStore(table))) {
        const finding = records.index("chat").getAllKeys(id);
        finding.onsuccess = () => finding.result.forEach(key => records.delete(key));
      }
    });
    if (isRemoved) this.#channel.postMessage([{ table: "chats", id, record: null }]);
  }

  #queue(change) {
    this.#unsaved.set(`${change.table}/${change.id}`, change);
    this.#writeSoon();
  }

  #writeSoon() {
    if (this.#isWriteDue) return;
    this.#isWriteDue = true;
    if (this.#hasFailed) setTimeout(() => this.#write(), RETRY_MS);
    else queueMicrotask(() => this.#write());
  }

  /** Write all that is unsaved, or none of it, so that no stored record refers to one that is missing. */
  async #write() {
    this.#isWriteDue = false;
    const changes = new Map(this.#unsaved);
    const isWritten = await this.#transact(transaction => {
      for (const { table, id, record } of changes.values()) {
        if (record) transaction.objectStore(table).put(record);
        else transaction.objectStore(table).delete(id);
      }
      transaction.commit(); // Without this, a reload in the next moment would abort it.
    });
    if (!isWritten) {
      if (this.#database) this.#writeSoon();
      return;
    }
    for (const [key, change] of changes) {
      if (this.#unsaved.get(key) === change) this.#unsaved.delete(key);
    }
    this.#channel.postMessage([...changes.values()]);
    if (this.#hasFailed) this.#onProblem("");
    this.#hasFailed = false;
  }

  /** Run `work` in a transaction, and say whether that was committed. */
  async #transact(work) {
    if (!this.#database) return false;
    try {
      const transaction = this.#database.transaction(TABLES, "readwrite");
      await new Promise((resolve, reject) => {
        transaction.oncomplete = resolve;
        transaction.onabort = () => reject(transaction.error);
        work(transaction);
      });
      return true;
    } catch (error) {
      this.#fail(error);
      return false;
    }
  }

  #fail(error) {
    this.#hasFailed = true;
    this.#onProblem(explain(error));
  }
}

function upgrade(database, oldVersion) {
  if (oldVersion < 1) {
    for (const table of TABLES) {
      const records = database.createObjectStore(table, { keyPath: "id" });
      if (CHAT_CONTENTS.includes(table)) records.createIndex("chat", "chat");
    }
  }
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function explain(error) {
  const wayOut = "Settings has a button to download this chat.";
  switch (error?.name) {
    case "QuotaExceededError":
      return `The browser's storage is full, so your latest changes are not saved. Delete an old chat. ${wayOut}`;
    case "VersionError":
      return `A newer release of this page has taken over your chats, so this one saves nothing. ${wayOut}`;
    default:
      return `The browser does not let this page save your chats (${error?.name}). ${wayOut}`;
  }
}
