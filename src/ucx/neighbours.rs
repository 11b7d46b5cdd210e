//! UCX's other transports in this process, where they decide what the plugin should take on.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};

use super::abi::flags::component_attr_field::MD_RESOURCE_COUNT;
use super::abi::libuct::Libuct;
use super::abi::{ComponentAttr, Status};
use crate::os::huge_pages;

/// The components that copy to and from a GPU, each with its transport's names in `UCX_TLS`.
const GPUS: [(&CStr, &[&str]); 4] = [
    (c"cuda_cpy", &["cuda_copy", "cuda"]),
    (c"rocm_cpy", &["rocm_copy", "rocm"]),
    (c"ze_cpy", &["ze_copy", "ze"]),
    (c"gaudi_gdr", &["gaudi_gdr", "gaudi"]),
];
const SYSV: &[&str] = &["sysv", "sm", "shm", "mm"];
const POSIX: &[&str] = &["posix", "sm", "shm", "mm"];
const NETWORKS: &[&str] = &["tcp", "ib", "rc", "dc", "ud"];
const XPMEM: &[&str] = &["xpmem", "sm", "shm", "mm"];

#[derive(Clone, Copy)]
pub struct Neighbours {
    /// UCP stages a GPU's data in host memory that sysv or posix has allocated. The peer can map
    /// that only if the same transport is one of its lanes, which it is only for messages.
    pub stage_for_gpu: bool,
    /// sysv puts large allocations on huge pages while there are any, and our arena cannot.
    use_huge_pages: bool,
    /// UCX's own xpmem transport is at work.
    pub have_xpmem: bool,
    /// `UCX_TLS` lets us in.
    pub admit_us: bool,
    /// `UCX_TLS` lets some other transport reach the processes of this node.
    pub can_replace_us: bool,
    /// sysv is there for peers without the plugin, and nobody has asked for posix by name.
    pub can_spare_posix: bool,
}

impl Neighbours {
    /// `transports` is the value of `UCX_TLS`, and `name` is ours in it.
    pub fn find(libuct: &Libuct, transports: &str, name: &str) -> Self {
        let allowed = |names| allows(transports, names);
        let works = |(name, names)| allowed(names) && has_device(libuct, name);
        let stage_for_gpu = (allowed(SYSV) || allowed(POSIX)) && GPUS.into_iter().any(works);
        Self {
            stage_for_gpu,
            can_spare_posix: allowed(SYSV) && !transports.contains("posix") && !stage_for_gpu,
            admit_us: allows(transports, &[name]),
            use_huge_pages: allowed(SYSV),
            can_replace_us: allowed(SYSV) || allowed(POSIX) || allowed(NETWORKS),
            have_xpmem: works((c"xpmem", XPMEM)),
        }
    }

    /// Whether a job would lose by allocating from us.
    pub fn allocate_better(self) -> bool {
        self.stage_for_gpu || self.use_huge_pages && huge_pages::any_free()
    }
}

/// Whether a `UCX_TLS` lets in the transport that goes by these names.
fn allows(list: &str, names: &[&str]) -> bool {
    // A leading backslash only says that a name is no alias.
    let is_named = |list: &str| {
        list.split(',')
            .any(|entry| names.contains(&entry.trim_start_matches('\\')))
    };
    match list.strip_prefix('^') {
        Some(excluded) => !is_named(excluded),
        None => list == "all" || is_named(list),
    }
}

/// A module that is installed, but finds no device, lists no memory domain.
fn has_device(libuct: &Libuct, name: &CStr) -> bool {
    type Query = unsafe extern "C" fn(*const u8, &mut ComponentAttr) -> Status;
    let (Some(component), Some(query)) = (
        libuct
            .library
            .component(libuct.release, name.to_bytes_with_nul()),
        libuct.library.symbol(c"uct_component_query"),
    ) else {
        return false;
    };
    let mut attr = ComponentAttr {
        field_mask: MD_RESOURCE_COUNT,
        ..ComponentAttr::default()
    };
    // SAFETY: this is public API, and the component is registered.
    let status = unsafe { std::mem::transmute::<*mut c_void, Query>(query)(component, &mut attr) };
    status == Status::OK && attr.md_resource_count > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_transports_is_read_as_ucx_reads_it() {
        for list in ["all", "sm,self", "rc,\\sysv", "^posix", "^cuda,tcp"] {
            assert!(allows(list, SYSV), "{list}");
        }
        for list in ["xpshm,self", "posix", "^sm", "^tcp,sysv", "sysv:aux", ""] {
            assert!(!allows(list, SYSV), "{list}");
        }
    }
}
