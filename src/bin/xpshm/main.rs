//! The `xpshm` command.

fn main() {}
