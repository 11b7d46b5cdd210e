//! Has no code: it is here for the feature that it asks of `xpshm`.
//!
//! `--no-default-features --features hjelmn` means the same to Cargo in a checkout as in a program
//! that depends on the library, yet only the checkout should build the command. As a default member
//! of the workspace, this crate turns `command` back on there.
