//! Finding the application's own libuct, and its release. The plugin never links to UCX, as that
//! would bring the system's copy in beside it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::ptr::NonNull;

use super::release::Release;
use super::signs;
use super::{Class, ListLink};

/// A loaded library, which stays loaded from now on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Library(NonNull<c_void>);

// SAFETY: the dynamic linker's handles are valid in every thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

/// Every libuct has it, and the plugin does not.
const IN_LIBUCT: &CStr = c"uct_component_query";

impl Library {
    /// The libuct that the code at `caller` uses, or else any that is loaded, whatever its name.
    pub fn libuct(caller: *const c_void) -> Option<Self> {
        let used_by = |library: Self| Self::holding(library.symbol(IN_LIBUCT)?);
        Self::holding(caller)
            .and_then(used_by)
            .or_else(|| Self::holding(global(IN_LIBUCT)?))
            .or_else(|| loaded("libuct").find_map(used_by))
    }

    /// The libuct that has this function, if it is a libuct's.
    pub fn defining(function: *const c_void) -> Option<Self> {
        Self::holding_both(function, IN_LIBUCT)
    }

    fn holding_both(address: *const c_void, name: &CStr) -> Option<Self> {
        let library = Self::holding(address)?;
        (Self::holding(library.symbol(name)?)? == library).then_some(library)
    }

    fn holding(address: *const c_void) -> Option<Self> {
        // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` takes any address.
        let name = unsafe {
            let mut info = std::mem::zeroed();
            (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null())
                .then(|| CStr::from_ptr(info.dli_fname))
        };
        Self::named(name?)
    }

    fn named(name: &CStr) -> Option<Self> {
        // SAFETY: loads nothing new.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() {
            // SAFETY: takes away our failure, which the application would take for its own.
            unsafe { libc::dlerror() };
        }
        NonNull::new(handle).map(Self)
    }

    /// What is added to the addresses in its file.
    pub fn base(self) -> Option<usize> {
        let mut link_map = std::ptr::null::<usize>();
        // SAFETY: the handle is open, and a `link_map` starts with that number.
        unsafe {
            let answer = (&raw mut link_map).cast();
            (libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_LINKMAP, answer) == 0).then(|| *link_map)
        }
    }

    /// Looks in the library, and in those that it needs.
    pub fn symbol(self, name: &CStr) -> Option<*mut c_void> {
        look_up(self.0.as_ptr(), name)
    }

    /// The definition that the library itself uses. A program that names one of its variables gets
    /// a copy of it, which takes the original's place.
    pub fn binding(self, name: &CStr) -> Option<*mut c_void> {
        let own = self.symbol(name)?;
        let is_global = global(IN_LIBUCT).is_none_or(|first| Some(first) == self.symbol(IN_LIBUCT));
        global(name).filter(|_| is_global).or(Some(own))
    }

    /// The libucp on top of this libuct. Finding it also keeps it loaded, which it must be: libuct
    /// now outlives the application's `dlclose`, and has libucp's tables on its lists.
    pub fn libucp(self) -> Option<Self> {
        loaded("libucp").find(|libucp| libucp.symbol(IN_LIBUCT) == self.symbol(IN_LIBUCT))
    }

    /// This libuct's release, or a description of one that is not supported.
    pub fn release(self) -> Result<&'static Release, String> {
        let version = self
            .libucp()
            .and_then(|libucp| libucp.symbol(c"ucp_get_version"))
            .map(|function| {
                type GetVersion = unsafe extern "C" fn(*mut c_uint, *mut c_uint, *mut c_uint);
                let (mut major, mut minor, mut patch) = (0, 0, 0);
                // SAFETY: this is public API, with this signature in every release.
                unsafe {
                    std::mem::transmute::<*mut c_void, GetVersion>(function)(
                        &mut major, &mut minor, &mut patch,
                    )
                };
                (major, minor)
            });
        let release = signs::identify(version, |name| self.symbol(name).is_some())?;
        // SAFETY: the functions are this libuct's.
        let trials_agree = || unsafe { signs::trials_agree(release, |name| self.symbol(name)) };
        if !self.has_layout(release) || !trials_agree() {
            return Err(signs::snapshot_near(release.minor));
        }
        Ok(release)
    }

    /// Holds the table against the built-in `self` transport, and against the interface's size.
    fn has_layout(self, release: &Release) -> bool {
        let (Some(self_tl), Some(class)) = (
            self.binding(c"uct_self_tl"),
            self.binding(c"uct_base_iface_t_class"),
        ) else {
            return false;
        };
        // SAFETY: a class starts like this in every release.
        let iface_size = unsafe { (*class.cast::<Class>()).size };
        let has_self_tl = |component: *const u8| {
            let list = component
                .wrapping_add(release.component.tl_list)
                .cast::<ListLink>();
            // SAFETY: the list is at a known distance before the link by which we came here.
            unsafe { (*list).next.cast::<c_void>() == self_tl.wrapping_byte_add(release.tl_list) }
        };
        (1280..=size_of::<super::BaseIface>()).contains(&iface_size)
            && self.component(release, b"self\0").is_some_and(has_self_tl)
    }

    /// The registered component with a name, which is given with its terminator.
    pub fn component(self, release: &Release, name: &[u8]) -> Option<*const u8> {
        let head = self.binding(c"uct_components_list")?.cast::<ListLink>();
        let next = |link: &*mut ListLink| {
            // SAFETY: a circular list whose members are never freed.
            Some(unsafe { (**link).next }).filter(|&next| next != head && !next.is_null())
        };
        std::iter::successors(next(&head), next)
            .map(|link| {
                link.cast::<u8>()
                    .cast_const()
                    .wrapping_sub(release.component.list)
            })
            // SAFETY: if the table is wrong, this is still within the data of a loaded library.
            .find(|&component| unsafe { std::slice::from_raw_parts(component, name.len()) } == name)
    }
}

pub fn is_in_libucp(function: *const c_void) -> bool {
    Library::holding_both(function, c"ucp_worker_create").is_some()
}

pub fn has_mpi() -> bool {
    loaded("libmpi").chain(loaded("libmpich")).next().is_some()
}

/// The loaded libraries that may hold Open MPI's pml/ucx.
pub fn open_mpi() -> impl Iterator<Item = Library> {
    let is_open_mpi = |library: &Library| library.symbol(c"ompi_mpi_comm_world").is_some();
    loaded("mca_pml_ucx").chain(loaded("libmpi").filter(is_open_mpi))
}

/// The first definition in the process's global scope.
pub fn global(name: &CStr) -> Option<*mut c_void> {
    look_up(libc::RTLD_DEFAULT, name)
}

fn look_up(handle: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: no handle is ever closed. `dlerror` takes away a failure that is not the program's.
    unsafe {
        let address = libc::dlsym(handle, name.as_ptr());
        libc::dlerror();
        (!address.is_null()).then_some(address)
    }
}

/// The loaded libraries whose file name is `stem`, then a dot or, as in a wheel, a dash.
fn loaded(stem: &str) -> impl Iterator<Item = Library> {
    unsafe extern "C" fn collect(
        info: *mut libc::dl_phdr_info,
        _: usize,
        names: *mut c_void,
    ) -> c_int {
        // SAFETY: `names` is the vector below, and the linker's record is valid during the call.
        unsafe {
            let name: *const c_char = (*info).dlpi_name;
            if !name.is_null() {
                (*names.cast::<Vec<CString>>()).push(CStr::from_ptr(name).into());
            }
        }
        0
    }
    let mut names: Vec<CString> = Vec::new();
    // SAFETY: the callback matches the argument.
    unsafe { libc::dl_iterate_phdr(Some(collect), (&raw mut names).cast()) };
    names.retain(|path| {
        let file = path
            .to_bytes()
            .rsplit(|&byte| byte == b'/')
            .next()
            .unwrap_or_default();
        matches!(file.strip_prefix(stem.as_bytes()), Some([b'.' | b'-', ..]))
    });
    names.into_iter().filter_map(|name| Library::named(&name))
}
