"""For SGLang: `hicache.KvrouterdStorage` and `linker.KvrouterdLinker`. See docs/sglang.md."""
