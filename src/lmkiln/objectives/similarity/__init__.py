"""Binary-code similarity, after UniASM (Gu, Shu and Hu, 2022)."""
