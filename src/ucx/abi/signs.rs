//! Which release's ABI a libuct has.
//!
//! Vendors ship snapshots of UCX's master, which report the next release long before they have its
//! ABI. So the symbols decide, and the version and a few trial calls must agree with them.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr;

use super::release::{MdOp, RELEASES, Release};
use super::{Function, IfaceAttr, IfaceOps, MdBase, Status};

/// The release that a library's symbols show, or a description of one that is not supported.
pub fn identify(
    version: Option<(u32, u32)>,
    exports: impl Fn(&CStr) -> bool,
) -> Result<&'static Release, String> {
    let is_known = |version| RELEASES.iter().any(|known| (1, known.minor) == version);
    if let Some((major, minor)) = version.filter(|&version| !is_known(version)) {
        return Err(format!("UCX {major}.{minor}"));
    }
    let release = RELEASES
        .iter()
        .rfind(|release| exports(release.signs.marker))
        .ok_or("an earlier UCX")?;
    let is_whole = release.signs.completed_by.is_none_or(&exports)
        && !release.signs.outgrown_by.is_some_and(&exports);
    match version {
        Some((_, minor)) if minor != release.minor => Err(snapshot_near(minor)),
        _ if !is_whole => Err(snapshot_near(release.minor)),
        _ => Ok(release),
    }
}

pub fn snapshot_near(minor: u32) -> String {
    format!("a snapshot of UCX that is not laid out as 1.{minor} is")
}

type MkeyPack = unsafe extern "C" fn(*const MdBase, *mut c_void, *mut c_void) -> Status;
type EstimatePerf = unsafe extern "C" fn(*const c_void, *mut u64) -> Status;
type DescribeMd = unsafe extern "C" fn(*mut u64);

/// Room for any struct that a trial hands to the library, several times over.
const SCRATCH_WORDS: usize = 512;

/// Tries what changed between releases with no symbol to show for it. Nothing is registered, and
/// the library writes only to memory that is lent to it here.
///
/// # Safety
/// `symbol` gives the functions of a libuct that [`identify`] has taken for `release`.
pub unsafe fn trials_agree(
    release: &Release,
    symbol: impl Fn(&CStr) -> Option<*mut c_void>,
) -> bool {
    use std::mem::transmute;
    // SAFETY: these have had the same signatures for as long as they have existed.
    unsafe {
        symbol(c"uct_md_mkey_pack")
            .is_some_and(|pack| packs_keys_as(release, transmute::<*mut c_void, MkeyPack>(pack)))
            && symbol(c"uct_base_iface_estimate_perf").is_some_and(|estimate| {
                estimates_as(release, transmute::<*mut c_void, EstimatePerf>(estimate))
            })
            && symbol(c"uct_md_base_md_query").is_none_or(|describe| {
                describes_domains_as(release, transmute::<*mut c_void, DescribeMd>(describe))
            })
    }
}

/// Sees which argument of a dummy domain's `mkey_pack` gets the buffer.
unsafe fn packs_keys_as(release: &Release, pack: MkeyPack) -> bool {
    /// Its status is the number of the first argument that is the same as the handle.
    extern "C" fn find(_: usize, handle: usize, a: usize, b: usize, c: usize, d: usize) -> Status {
        let later = [a, b, c, d].iter().position(|&word| word == handle);
        Status(later.map_or(0, |index| index as i8 + 3))
    }
    let arguments = |op: &MdOp| match op {
        MdOp::MkeyPack13 => Some(4),
        MdOp::MkeyPack16 => Some(6),
        _ => None,
    };
    let ops = [find as Function; 32];
    let md = MdBase {
        ops: ops.as_ptr().cast(),
        component: ptr::null(),
    };
    let mut buffer = [0u64; SCRATCH_WORDS];
    let buffer = buffer.as_mut_ptr().cast();
    // SAFETY: it checks that no argument is null, and passes them on.
    Some(unsafe { pack(&md, buffer, buffer) }.0) == release.md_ops.iter().find_map(arguments)
}

/// Asks a dummy interface for the one figure whose default is known.
unsafe fn estimates_as(release: &Release, estimate: EstimatePerf) -> bool {
    unsafe extern "C" fn query(_: *const c_void, attr: *mut IfaceAttr) -> Status {
        // SAFETY: the library passes a place for the answer.
        unsafe { (*attr).overhead = 0.0 };
        Status::OK
    }
    let iface = (IfaceOps::all(query as Function), [0u64; SCRATCH_WORDS]);
    let field = release.perf.max_inflight_eps;
    let mut attr = [0u64; SCRATCH_WORDS];
    attr[0] = 1 << field.bit;
    // SAFETY: it queries the interface, and fills the fields that the mask names.
    let status = unsafe { estimate((&raw const iface.0).cast(), attr.as_mut_ptr()) };
    status == Status::OK && attr[field.offset / 8] == u64::MAX
}

/// Looks for the defaults that are not zero: any length, all CPUs, and an alignment of 1.
unsafe fn describes_domains_as(release: &Release, describe: DescribeMd) -> bool {
    let layout = release.md_attr;
    let (mut attr, mut expected) = ([0; SCRATCH_WORDS], [0; SCRATCH_WORDS]);
    expected[layout.max_reg / 8] = u64::MAX;
    expected[layout.local_cpus / 8..][..16].fill(u64::MAX);
    layout.reg_alignment.inspect(|at| expected[at / 8] = 1);
    // SAFETY: it only fills the struct.
    unsafe { describe(attr.as_mut_ptr()) };
    attr == expected
}

#[cfg(test)]
mod tests {
    use super::*;

    fn release(minor: u32) -> &'static Release {
        RELEASES.iter().find(|known| known.minor == minor).unwrap()
    }

    fn identified(minor: Option<u32>, symbols: &str) -> Option<u32> {
        let exports = |name: &CStr| symbols.split(' ').any(|s| s.as_bytes() == name.to_bytes());
        let found = identify(minor.map(|minor| (1, minor)), exports);
        found.ok().map(|release| release.minor)
    }

    /// Each row is a stretch of UCX's master: its first commit, its version, and its latest symbols.
    #[test]
    #[rustfmt::skip]
    fn a_snapshot_between_two_layouts_is_refused_with_or_without_its_version() {
        for (commit, minor, symbols) in [
            ("b92bd4c7bd", 13, "uct_tl_register"),
            ("65c9c691ba", 14, "uct_tl_register uct_md_mkey_pack_v2 uct_md_mem_reg_v2"),
            ("79d8427dc5", 14, "uct_tl_register uct_md_mem_reg_v2 uct_md_query_v2"),
            ("5588db1557", 16, "uct_base_iface_is_reachable_v2 ucs_config_parser_get_env_vars"),
            ("9338ec9ad0", 17, "uct_rkey_compare ucs_config_doc_nop"),
            ("a9d993818a", 19, "uct_iface_fill_info_str_buf uct_iface_vfs_set_dirty"),
            ("3c2a93ef6e", 22, "uct_md_mem_elem_pack uct_iface_query_v2"),
            ("ee2994e7be", 22, "uct_md_mem_elem_pack uct_iface_query_v2 uct_ep_put_sgl_zcopy"),
            ("961504ba27", 23, "uct_ep_put_sgl_zcopy uct_md_mem_query_v2 uct_ep_outstanding_purge"),
        ] {
            assert_eq!(identified(Some(minor), symbols), None, "{commit}");
            assert_eq!(identified(None, symbols), None, "{commit}");
        }
    }

    #[test]
    fn the_version_must_agree_with_the_symbols() {
        let symbols = "uct_md_mem_elem_pack uct_ep_put_sgl_zcopy uct_md_mem_query_v2";
        let found = [None, Some(21), Some(22), Some(23)].map(|minor| identified(minor, symbols));
        assert_eq!(found, [Some(22), None, Some(22), None]);
    }

    /// Stand-ins for the older functions that snapshots of 1.16, 1.18 and 1.19 still have.
    #[test]
    fn trials_tell_an_older_layout_that_no_symbol_shows() {
        type Pack =
            extern "C" fn(*const MdBase, *mut c_void, &u64, *mut c_void, u64, u64) -> Status;
        unsafe extern "C" fn pack(md: *const MdBase, memh: *mut c_void, to: *mut c_void) -> Status {
            // SAFETY: the dummy domain has this many operations.
            unsafe { (*(*md).ops.cast::<Pack>().add(8))(md, memh, &0, to, 0, to as u64) }
        }
        unsafe extern "C" fn estimate(_: *const c_void, attr: *mut u64) -> Status {
            // SAFETY: within the scratch memory.
            unsafe { *attr.add(10) = if *attr == 1 << 10 { u64::MAX } else { 0 } };
            Status::OK
        }
        unsafe extern "C" fn describe(attr: *mut u64) {
            // SAFETY: within the scratch memory.
            unsafe {
                (*attr.add(2), *attr.add(65)) = (u64::MAX, 1);
                attr.add(16).write_bytes(0xff, 16);
            }
        }
        // SAFETY: the stand-ins do as the library's functions do.
        unsafe {
            assert!(packs_keys_as(release(15), pack) && !packs_keys_as(release(16), pack));
            assert!(estimates_as(release(18), estimate) && !estimates_as(release(19), estimate));
            assert!(describes_domains_as(release(17), describe));
            assert!(!describes_domains_as(release(18), describe));
        }
    }
}
