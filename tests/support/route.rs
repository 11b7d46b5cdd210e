//! The paths that a large transfer can take: how to force each, and how to see that it was taken.

use std::path::PathBuf;

use super::{Bytes, Fixture, Job, Outcome, prefix};

/// What stands between the plugin and the XPMEM module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// conda-forge's build of the open library.
    Open,
    /// A stand-in with HPE's `_2` calls.
    Hpe,
    /// A stand-in with only the plain calls, and no `xpmem_init`.
    HpePlain,
    /// As `Hpe`, but it cannot export a whole address space.
    HpeRanges,
    /// Only the device.
    Absent,
}

impl Library {
    pub const ALL: [Self; 5] = [
        Self::Open,
        Self::Hpe,
        Self::HpePlain,
        Self::HpeRanges,
        Self::Absent,
    ];

    /// Builds the stand-in with the given `-D` flags.
    pub fn stand_in(flags: &[&str]) -> PathBuf {
        let source = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/xpmem-shim/tests/fixtures/stand_in.c"
        );
        Fixture::new("libxpmem.so.0", &[source])
            .shared()
            .flags(flags)
            .build()
    }

    pub fn path(self) -> Option<PathBuf> {
        match self {
            Self::Open => Some(prefix("xpmem").join("lib/libxpmem.so.0")),
            Self::Hpe => Some(Self::stand_in(&[])),
            Self::HpePlain => Some(Self::stand_in(&["-DPLAIN"])),
            Self::HpeRanges => Some(Self::stand_in(&["-DNO_WHOLE_SPACE"])),
            Self::Absent => None,
        }
    }

    pub fn build_all() {
        for library in Self::ALL {
            library.path();
        }
    }

    pub fn variant(self) -> &'static str {
        match self {
            Self::Open => "hjelmn",
            Self::Hpe | Self::HpePlain | Self::HpeRanges => "hpe",
            Self::Absent => "device",
        }
    }

    /// Offers this library, and leaves the choice of path to the plugin.
    pub fn offer(self, job: Job) -> Job {
        job.envs(self.path().map(|path| ("UCX_XPSHM_LIBRARY", path)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Memfd,
    Cma,
    Queue,
    Xpmem(Library),
}

impl Route {
    pub const HOST: [Self; 3] = [Self::Memfd, Self::Cma, Self::Queue];
    pub const HOST_ZERO_COPY: [Self; 2] = [Self::Memfd, Self::Cma];
    pub const XPMEM: Self = Self::Xpmem(Library::Open);

    /// Whether a peer's memory is mapped, as short puts, atomics and `ucp_rkey_ptr` need.
    pub fn is_mapped(self) -> bool {
        matches!(self, Self::Memfd | Self::Xpmem(_))
    }

    /// Closes every other zero-copy path, and the stage. `Memfd` is for the cases of the C harness only.
    pub fn force(self, job: Job) -> Job {
        let cma = if self == Self::Cma { "y" } else { "n" };
        let job = job.envs([("UCX_XPSHM_CMA", cma), ("UCX_XPSHM_STAGE", "n")]);
        match self {
            Self::Xpmem(library) => library.offer(job),
            Self::Memfd => Self::allocate(job).env("UCX_XPSHM_VARIANT", "none"),
            Self::Cma | Self::Queue => job.env("UCX_XPSHM_VARIANT", "none"),
        }
    }

    /// Has a case of the C harness take its buffers from the plugin.
    pub fn allocate(job: Job) -> Job {
        job.arg("memory=allocated")
            .env("UCX_ALLOC_PRIO", "md:xpshm,mmap,heap")
    }

    pub fn share_of(self, bytes: Bytes) -> u64 {
        match self {
            Self::Memfd => bytes.memfd,
            Self::Cma => bytes.cma,
            Self::Queue => bytes.queue,
            Self::Xpmem(_) => bytes.xpmem,
        }
    }

    /// This route carried at least `least` bytes, and no other zero-copy route carried any.
    #[track_caller]
    pub fn assert_carried(self, outcome: &Outcome, least: u64) {
        let bytes = outcome.bytes();
        let share = self.share_of(bytes);
        assert!(
            least > 0 && share >= least,
            "{self:?} carried less than {least}: {outcome}"
        );
        let zero_copy = if self == Self::Queue { 0 } else { share };
        assert_eq!(bytes.zero_copy(), zero_copy, "not only {self:?}: {outcome}");
        let variant = match self {
            Self::Xpmem(library) => library.variant(),
            _ => "none",
        };
        assert!(
            outcome
                .reports
                .iter()
                .all(|report| report.variant == variant),
            "not {variant}: {outcome}"
        );
    }

    /// This route carried all that the job printed as `large=`.
    #[track_caller]
    pub fn assert_carried_large(self, outcome: &Outcome) {
        self.assert_carried(outcome, outcome.figure("large"));
    }
}
