//! Lets an executable carry the shared libraries that were built with it.
//!
//! Stable Cargo has no way to ask for a dependency's `cdylib`. But a library that is both `rlib`
//! and `cdylib` is finished before its dependents are compiled, and the compiler's own arguments
//! say where it is.

use std::path::{Path, PathBuf};
use std::{env, fs};

use proc_macro::TokenStream;

/// `shared_library!(name)` is the `cdylib` of the dependency `name`, as a `&'static [u8]`.
///
/// Nothing of the dependency is linked. When the crate is only being checked or documented, there
/// is no library, and the bytes are empty.
#[proc_macro]
pub fn shared_library(name: TokenStream) -> TokenStream {
    let arguments = compiler_arguments();
    let links = arguments.iter().any(|argument| {
        let outputs = argument.strip_prefix("--emit=").unwrap_or_default();
        outputs.split(',').any(|output| output == "link")
    });
    let code = match find(&name.to_string(), &arguments) {
        Some(library) if links => format!("include_bytes!({library:?})"),
        None if links => {
            format!("compile_error!(\"`{name}` is not a dependency built as rlib and cdylib\")")
        }
        _ => "&[]".into(),
    };
    code.parse().expect("the expansion is an expression")
}

fn find(name: &str, arguments: &[String]) -> Option<PathBuf> {
    let prefix = format!("{name}=");
    let rlib = arguments
        .windows(2)
        .filter(|pair| pair[0] == "--extern")
        .find_map(|pair| pair[1].strip_prefix(&prefix))?;
    Path::new(rlib).with_extension("so").canonicalize().ok()
}

/// Cargo moves a command line that is too long into a file, one argument a line.
fn compiler_arguments() -> Vec<String> {
    let mut arguments = Vec::new();
    for argument in env::args_os() {
        let argument = argument.to_string_lossy();
        match argument.strip_prefix('@').map(fs::read_to_string) {
            Some(Ok(file)) => arguments.extend(file.lines().map(String::from)),
            _ => arguments.push(argument.into_owned()),
        }
    }
    arguments
}
