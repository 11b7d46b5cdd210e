//! Which paths work between two ranks. They are siblings, as ranks are: Yama treats a parent
//! differently.

use std::fs;

use anyhow::Result;
use clap::ValueEnum;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use uct_xpshm::Error;
use uct_xpshm::diagnose::{Beacon, Reach, SharedBy, reach};
use uct_xpshm::settings::Settings;

use super::probe::{Probe, listen, say};
use super::verdict::Verdict;
use super::xpmem::Xpmem;
use crate::launch::{Job, ucx::Config};

/// The namespaces that each rank has to itself.
#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    None,
    User,
    Pid,
    UserAndPid,
    UserAndNet,
}

impl Isolation {
    pub(super) const CONTAINERS: [Self; 4] =
        [Self::User, Self::Pid, Self::UserAndPid, Self::UserAndNet];

    fn wrapper(self) -> &'static [&'static str] {
        match self {
            Self::None => &[],
            Self::User => &["unshare", "-r"],
            Self::Pid => &["unshare", "-pf", "--mount-proc"],
            Self::UserAndPid => &["unshare", "-rpf", "--mount-proc"],
            Self::UserAndNet => &["unshare", "-rn"],
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Paths {
    /// How a rank gets its peer's shared memory: `proc`, `socket` or `sysv`.
    pub shared_by: Option<String>,
    pub queue: Verdict,
    pub memfd: Verdict,
    pub cma: Verdict,
    pub xpmem: Verdict,
}

impl Paths {
    fn unreachable(reason: impl std::fmt::Display) -> Self {
        let verdict = Verdict::no(
            format!("ranks can share no memory, so UCX uses another transport: {reason:#}"),
            "Run the ranks as one user in one network namespace, or in one IPC namespace with \
             UCX_XPSHM_SYSV=y. Allow them memfd_create and Unix sockets, and check ulimit -a.",
        );
        Self {
            shared_by: None,
            queue: verdict.clone(),
            memfd: verdict.clone(),
            cma: verdict.clone(),
            xpmem: verdict,
        }
    }

    pub fn by_name(&self) -> [(&'static str, &Verdict); 4] {
        [
            ("queue", &self.queue),
            ("memfd", &self.memfd),
            ("cma", &self.cma),
            ("xpmem", &self.xpmem),
        ]
    }
}

/// What would work if each rank had a container of its own.
#[derive(Serialize)]
pub struct Container {
    pub namespaces: Isolation,
    pub paths: Option<Paths>,
    /// Why such a container could not be made.
    pub not_tried: Option<String>,
}

impl Container {
    pub fn examine(namespaces: Isolation) -> Self {
        let trial = try_pair(namespaces);
        Self {
            namespaces,
            not_tried: trial.as_ref().err().map(|error| format!("{error:#}")),
            paths: trial.ok(),
        }
    }
}

pub fn between_ranks() -> Paths {
    try_pair(Isolation::None).unwrap_or_else(Paths::unreachable)
}

fn try_pair(isolation: Isolation) -> Result<Paths> {
    let start = || {
        let name = isolation.to_possible_value();
        let mut command = Probe::command(isolation.wrapper())?;
        Probe::start(
            command
                .arg("peer")
                .args(name.as_ref().map(|n| n.get_name())),
        )
    };
    let (mut owner, mut visitor) = (start()?, start()?);
    let key: Vec<u8> = owner.answer()?;
    let _: Vec<u8> = visitor.answer()?;
    visitor.tell(&key)?;
    Ok(visitor.answer().unwrap_or_else(|death| Paths {
        cma: Verdict::no(
            format!("{death:#}, as if a seccomp filter killed it for process_vm_readv"),
            "Set UCX_XPSHM_CMA=n.",
        ),
        ..Paths::unreachable(death)
    }))
}

/// In the trial: says its key, and if it is told another's, what works towards that.
pub fn be_peer(isolation: Isolation) -> Result<()> {
    let settings = Config::read(&Job::default()).settings;
    let beacon = Beacon::start(&settings)?;
    say(&beacon.key())?;
    let Some(key) = listen::<Vec<u8>>() else {
        return Ok(());
    };
    say(&match reach(&settings, &key) {
        Ok(found) => explain(&found, &settings, &beacon, isolation),
        Err(error) => Paths::unreachable(error),
    })
}

fn explain(found: &Reach, settings: &Settings, own: &Beacon, isolation: Isolation) -> Paths {
    let shared_by = match found.shared_by {
        SharedBy::Sysv => "sysv",
        SharedBy::Socket => "socket",
        SharedBy::Proc => "proc",
    };
    Paths {
        shared_by: Some(shared_by.into()),
        queue: Verdict::yes(),
        memfd: Verdict::yes(),
        cma: match found.cma {
            Ok(()) => Verdict::yes(),
            Err(error) => explain_cma(error, settings, own, isolation),
        },
        xpmem: match (found.xpmem, Xpmem::examine(settings).verdict) {
            (Err(error), Verdict { usable: true, .. }) => Verdict::no(
                error,
                "Run the ranks as one user, and look in dmesg for the module's messages.",
            ),
            (_, of_the_node) => of_the_node,
        },
    }
}

fn explain_cma(error: Error, settings: &Settings, own: &Beacon, isolation: Isolation) -> Verdict {
    if !settings.cma {
        return Verdict::no("UCX_XPSHM_CMA is off", "Set UCX_XPSHM_CMA=y.");
    }
    // No ptrace rule keeps a process from its own memory.
    if let Ok(Err(Error::System(_, errno))) = reach(settings, &own.key()).map(|own| own.cma) {
        return match errno == Errno::ENOSYS && !has_seccomp_filter() {
            true => Verdict::no(
                "the kernel has no process_vm_readv",
                "Use a kernel built with CONFIG_CROSS_MEMORY_ATTACH.",
            ),
            false => Verdict::no(
                format!("a seccomp filter denies process_vm_readv or process_vm_writev ({errno})"),
                "Allow both calls in the container's profile. In Docker, --cap-add SYS_PTRACE does.",
            ),
        };
    }
    let one_container = "Start all the ranks of a node in one container.";
    let lower_scope = "Ask an administrator for sysctl kernel.yama.ptrace_scope=1";
    match (isolation, yama_scope()) {
        (Isolation::Pid | Isolation::UserAndPid, _) => Verdict::no(
            "a process cannot name one in another PID namespace",
            one_container,
        ),
        (Isolation::User | Isolation::UserAndNet, _) => Verdict::no(
            "a process may not read one in another user namespace",
            one_container,
        ),
        (_, Some(1)) if !settings.ptracer => Verdict::no(
            "Yama's scope 1 admits only ancestors, and UCX_XPSHM_PTRACER is off",
            "Set UCX_XPSHM_PTRACER=y.",
        ),
        (_, Some(2)) => Verdict::no(
            "Yama's scope 2 admits only processes with CAP_SYS_PTRACE",
            format!("{lower_scope}."),
        ),
        (_, Some(3)) => Verdict::no(
            "Yama's scope 3 admits nobody",
            format!("{lower_scope}, which takes a reboot."),
        ),
        _ => Verdict::no(
            error,
            "Check that the program is readable and not setuid, and that no SELinux or AppArmor \
             rule denies ptrace.",
        ),
    }
}

pub fn yama_scope() -> Option<u8> {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    scope.ok()?.trim().parse().ok()
}

fn has_seccomp_filter() -> bool {
    fs::read_to_string("/proc/self/status").is_ok_and(|status| status.contains("Seccomp:\t2"))
}
