//! Where the real library and header are.

use std::env;
use std::path::PathBuf;

/// The prefix into which `ci/setup` installs conda-forge's `xpmem`.
pub fn real_prefix() -> PathBuf {
    let choices = [
        ("XPSHM_CACHE", "xpmem"),
        ("XDG_CACHE_HOME", "xpshm/xpmem"),
        ("HOME", ".cache/xpshm/xpmem"),
    ];
    let prefix = choices
        .into_iter()
        .find_map(|(name, rest)| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(|value| PathBuf::from(value).join(rest))
        })
        .expect("HOME is set");
    assert!(prefix.is_dir(), "no {}: run ci/setup", prefix.display());
    prefix
}
