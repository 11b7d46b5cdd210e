//! A parent exports a table of squares, and its child reads a few of them in one call.
//!
//! Run it with `cargo run --example slices`.

use std::error::Error;
use std::io::{Read, Write, stdin};
use std::process::{Command, Stdio};

use uct_xpshm::slices::{Export, KEY_LEN, Remote, Rights};

fn main() -> Result<(), Box<dyn Error>> {
    match std::env::var_os("SLICES_CHILD") {
        None => parent(),
        Some(_) => child(),
    }
}

fn parent() -> Result<(), Box<dyn Error>> {
    let squares = (0..100_000u64).flat_map(|n| (n * n).to_ne_bytes());
    let export = Export::new(squares.collect(), Rights::Read)?;

    let mut child = Command::new(std::env::current_exe()?)
        .env("SLICES_CHILD", "1")
        .stdin(Stdio::piped())
        .spawn()?;
    let mut pipe = child.stdin.take().ok_or("no pipe")?;
    pipe.write_all(&export.key())?;
    assert!(child.wait()?.success());
    Ok(())
}

fn child() -> Result<(), Box<dyn Error>> {
    let mut key = [0; KEY_LEN];
    stdin().read_exact(&mut key)?;
    let remote = Remote::open(&key)?;

    let wanted = [99_999, 12, 500, 12];
    let mut found = [[0; 8]; 4];
    remote.gather(&wanted.map(|n| 8 * n..8 * n + 8), found.as_flattened_mut())?;

    let found = found.map(u64::from_ne_bytes);
    println!("the squares of {wanted:?} are {found:?}");
    assert_eq!(found, wanted.map(|n| (n * n) as u64));
    Ok(())
}
