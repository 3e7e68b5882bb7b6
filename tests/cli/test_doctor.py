import os
import re


def test_it_lists_what_is_installed(run):
    result = run("doctor")
    assert result.status == 0 and re.search(r"\n    plain +.+ cpu +[\d.]+ .iB +\d+ +plain\n", result.out)
    assert all(word in result.out for word in ("reference", "gemma3", "Q4_K", "exact", os.environ["INFER_CACHE_DIR"]))
    assert "\nCache\n" in result.out


def test_it_says_why_each_thing_is_missing_and_still_succeeds(run, install):
    install("unloadable", "import a_missing_driver")
    install("kernelless", "@hookimpl\ndef infer_kernels(device): raise RuntimeError('no kernels today')")
    install(
        "rival",
        """
        from infer.backend import Unavailable
        from infer.presets import Preset

        class Abacus:
            name = "abacus"

            def devices(self):
                raise Unavailable("there are no beads. Buy some.")

        @hookimpl
        def infer_backends():
            return [Abacus()]

        @hookimpl
        def infer_presets():
            return [Preset("exact", "another", {})]
        """,
    )
    result = run("doctor")
    assert result.status == 0
    assert re.search("unloadable +failed: ModuleNotFoundError: No module named 'a_missing_driver'", result.out)
    assert re.search("kernelless +failed: RuntimeError: no kernels today", result.out)
    assert "abacus: no device: there are no beads. Buy some." in result.out
    assert "the preset 'exact' is claimed by the plugins 'presets' and 'rival'" in result.out
