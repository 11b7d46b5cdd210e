//! Link options for the plugin, and the files that `xpshm install` carries.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // UCX keeps pointers into the plugin for as long as the process lives.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libuct_xpshm.so");

    #[cfg(feature = "command")]
    carried::prepare().expect("cannot prepare the files that the command carries");
}

#[cfg(feature = "command")]
mod carried {
    use std::path::{Path, PathBuf};
    use std::{env, fs, io};

    pub fn prepare() -> io::Result<()> {
        for file in ["DEP_XPMEM_DROPIN_INCLUDE", "DEP_XPMEM_DROPIN_PKGCONFIG"] {
            let path = env::var(file).expect("xpmem-dropin names its files");
            println!("cargo::rustc-env={file}={path}");
        }

        let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
        compile_link_object(&out)?;
        list_headers(&out)
    }

    fn compile_link_object(out: &Path) -> io::Result<()> {
        const SOURCE: &str = "packaging/link.c";
        println!("cargo::rerun-if-changed={SOURCE}");
        // The object must suit whichever compiler the user links with.
        let objects = cc::Build::new()
            .file(SOURCE)
            .debug(false)
            .flag("-fno-lto")
            .warnings_into_errors(true)
            .compile_intermediates();
        fs::copy(&objects[0], out.join("link.o")).map(drop)
    }

    /// Writes an array of each header's name and text.
    fn list_headers(out: &Path) -> io::Result<()> {
        let mut entries = Vec::new();
        if let Ok(folder) = Path::new("include").canonicalize() {
            println!("cargo::rerun-if-changed=include");
            for header in fs::read_dir(folder)? {
                let header = header?;
                let (name, path) = (header.file_name(), header.path());
                entries.push(format!("({name:?}, include_str!({path:?}))"));
            }
        }
        entries.sort();
        fs::write(out.join("headers.rs"), format!("[{}]", entries.join(",")))
    }
}
