"""The objectives that teach a decoder to reply: `sft` and `dpo`."""
