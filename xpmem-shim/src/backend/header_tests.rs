//! Holds this crate's declarations, and the drop-in's header, against the real `xpmem.h`.

use std::any::type_name_of_val;
use std::mem::offset_of;
use std::path::Path;

use super::{Common, Plain};
use crate::backend::interface::Address;
use crate::constants::{ERRNO_NOPROC, PERMIT_MODE, READ_WRITE, WHOLE_SPACE};
use crate::library::Library;

#[path = "../../tests/support/real.rs"]
mod real;

/// bindgen's Rust for a header, without white space, and with C's types spelt as Rust's.
fn bindings(header: &Path) -> String {
    let probe = format!(
        "#include {header:?}\nconst unsigned long xpmem_maxaddr_is_all_ones = XPMEM_MAXADDR_SIZE == ~0UL;"
    );
    let text = bindgen::builder()
        .header_contents("probe.h", &probe)
        .allowlist_item("(xpmem|XPMEM)_.*")
        .generate_comments(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .unwrap()
        .to_string();
    let text: String = text.split_whitespace().collect();
    text.replace("::std::os::raw::", "")
        .replace("c_int", "i32")
        .replace(",)", ")")
}

fn real_bindings() -> String {
    bindings(&real::real_prefix().join("include/xpmem.h"))
}

/// What follows `prefix`, up to the end of the item.
fn item<'a>(bindings: &'a str, prefix: &str) -> &'a str {
    let (_, rest) = bindings
        .split_once(prefix)
        .unwrap_or_else(|| panic!("no {prefix} in {bindings}"));
    rest.split_once(';').unwrap().0
}

fn constant(bindings: &str, name: &str) -> i32 {
    item(bindings, &format!("pubconst{name}:"))
        .split_once('=')
        .unwrap()
        .1
        .parse()
        .unwrap()
}

/// As `(i64,usize)->i32`.
fn signature(bindings: &str, function: &str) -> String {
    let (arguments, result) = item(bindings, &format!("pubfn{function}("))
        .split_once(')')
        .unwrap();
    let types: Vec<_> = arguments
        .split_terminator(',')
        .map(|argument| argument.split_once(':').unwrap().1)
        .collect();
    let signature = format!("({}){result}", types.join(","));
    ["xpmem_segid_t", "xpmem_apid_t"]
        .into_iter()
        .fold(signature, |signature, id| {
            assert_eq!(item(bindings, &format!("pubtype{id}=")), "__s64");
            signature.replace(id, "i64")
        })
}

fn our_signature<F>(function: F) -> String {
    let name = type_name_of_val(&function).split_once("fn").unwrap().1;
    name.replace(' ', "")
        .replace("core::ffi::", "")
        .replace(std::any::type_name::<Address>(), "xpmem_addr")
}

fn check_header(bindings: &str) {
    let library = Library::open(&real::real_prefix().join("lib/libxpmem.so.0")).unwrap();
    let (common, plain) = (
        Common::load(&library, "").unwrap(),
        Plain::load(&library).unwrap(),
    );
    for (function, ours) in [
        ("xpmem_version", our_signature(common.version.unwrap())),
        ("xpmem_make", our_signature(common.make)),
        ("xpmem_remove", our_signature(common.remove.unwrap())),
        ("xpmem_get", our_signature(common.get)),
        ("xpmem_release", our_signature(common.release)),
        ("xpmem_attach", our_signature(plain.attach)),
        ("xpmem_detach", our_signature(plain.detach)),
    ] {
        assert_eq!(ours, signature(bindings, function), "{function}");
    }
    for (name, ours) in [
        ("XPMEM_RDWR", READ_WRITE),
        ("XPMEM_PERMIT_MODE", PERMIT_MODE),
        ("XPMEM_ERRNO_NOPROC", ERRNO_NOPROC),
        ("xpmem_maxaddr_is_all_ones", (WHOLE_SPACE == !0).into()),
    ] {
        assert_eq!(ours, constant(bindings, name), "{name}");
    }
    for (fact, ours) in [
        ("Sizeofxpmem_addr", size_of::<Address>()),
        ("Offsetoffield:xpmem_addr::apid", offset_of!(Address, apid)),
        (
            "Offsetoffield:xpmem_addr::offset",
            offset_of!(Address, offset),
        ),
    ] {
        let check = item(bindings, &format!("[\"{fact}\"]"));
        assert!(
            check.ends_with(&format!("-{ours}usize]")),
            "{ours}: {check}"
        );
    }
}

#[test]
fn our_declarations_match_the_real_header() {
    check_header(&real_bindings());
}

#[test]
fn the_drop_ins_header_matches_the_real_one() {
    let ours = bindings(&Path::new(env!("CARGO_MANIFEST_DIR")).join("dropin/include/xpmem.h"));
    check_header(&ours);
    assert_eq!(
        constant(&ours, "XPMEM_RDONLY"),
        constant(&real_bindings(), "XPMEM_RDONLY")
    );
    assert_eq!(signature(&ours, "xpmem_init"), "()->i32");
}
