//! Where XPMEM libraries are installed. The build script reads this file too.

/// The library's file names, the commonest first.
pub const NAMES: [&str; 3] = ["libxpmem.so.0", "libxpmem.so", "libxpmem.so.1"];

/// Folders that vendors use, and that the dynamic loader may not search.
pub const FOLDERS: [&str; 4] = [
    "/opt/cray/xpmem/default/lib64",
    "/opt/xpmem/lib64",
    "/opt/xpmem/lib",
    "/usr/lib64",
];

/// Folders that the dynamic loader searches by itself.
pub fn system_folders(arch: &str) -> [std::path::PathBuf; 3] {
    [
        "/usr/local/lib",
        &format!("/usr/lib/{arch}-linux-gnu"),
        "/usr/lib",
    ]
    .map(Into::into)
}
