"""What the rules of `audit` and `edge` share: their shape, waivers, and how findings are shown."""
