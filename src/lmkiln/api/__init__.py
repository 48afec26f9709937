"""One function a command, `LanguageModel` and `Trainer`."""
