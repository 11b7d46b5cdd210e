//! Names the library, and tells dependents where its header and pkg-config file are.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Not rustc-link-arg-cdylib, which Cargo would pass on to the libraries of dependents.
    println!("cargo::rustc-link-arg=-Wl,-soname,libxpmem.so.0,-z,nodelete");
    let package = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo names the package's folder");
    println!("cargo::metadata=include={package}/include");
    println!("cargo::metadata=pkgconfig={package}/cray-xpmem.pc");
}
