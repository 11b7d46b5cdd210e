//! What we tell UCP that our operations cost. It ranks transports by this, and from it works out
//! where eager messages end and rendezvous begins.

use crate::cpu::tuning::SwitchPoints;
use crate::ucx::abi::flags::ep_op;

/// What UCX's posix reports.
const POSIX_BANDWIDTH: f64 = 15360.0 * 1024.0 * 1024.0;
/// Above knem's. At `self`'s 20.3e9, UCP would send a process's messages to itself through us.
const ZCOPY_BANDWIDTH: f64 = 19e9;

/// In seconds, and bytes a second.
#[derive(Clone, Copy)]
pub struct Cost {
    pub overhead: f64,
    pub latency: f64,
    pub bandwidth: f64,
}

impl Cost {
    /// Just enough dearer to lose a tie.
    pub fn runner_up(self) -> Self {
        Self {
            overhead: self.overhead * 1.1,
            bandwidth: self.bandwidth * 0.9,
            ..self
        }
    }

    /// Behind sysv and posix, even if only one end has a GPU, and still ahead of any network.
    pub fn behind_ucx(self) -> Self {
        Self {
            overhead: self.overhead.max(150e-9),
            bandwidth: 10e9,
            ..self
        }
    }
}

/// The cost of an operation, which UCP's new protocols go by. Without one, the interface's own
/// figures, by which UCP picks transports and its old protocols switch to rendezvous.
pub fn of_messages(points: SwitchPoints, operation: Option<u32>) -> Cost {
    let (overhead, latency, bandwidth) = match (points, operation) {
        // All three kinds of message take one copy, but UCP adds one of its own to all but `am_zcopy`.
        // An overhead that outweighs it leaves to `am_short` all that fits, and makes `am_zcopy`
        // the choice for the fragments of the rest.
        (SwitchPoints::Ucx, Some(ep_op::AM_ZCOPY | ep_op::AM_BCOPY)) => {
            (10e-9, 60e-9, POSIX_BANDWIDTH)
        }
        (_, Some(ep_op::AM_ZCOPY)) => (1.7e-6, 60e-9, 20e9),
        (_, Some(ep_op::AM_BCOPY)) => (1.75e-6, 60e-9, 20e9),
        (_, Some(_)) => (5e-9, 60e-9, 20e9),
        // Given any latency, the old protocols use rendezvous for all that outgrows one message. So
        // it is counted as the overhead of both ends, which ranks us between `self` and `posix`.
        (SwitchPoints::Zen | SwitchPoints::ZenHuge, None) => (30e-9, 0.0, 20e9),
        (_, None) => (5e-9, 60e-9, POSIX_BANDWIDTH * 1.1),
    };
    Cost {
        overhead,
        latency,
        bandwidth,
    }
}

/// As [`of_messages`]. UCP takes eager messages to be several times slower than the queue is, so these
/// are not true costs. They put the switch where `docs/tuning.md` says.
pub fn of_zcopy(points: SwitchPoints, is_mapped: bool, operation: Option<u32>) -> Cost {
    let (overhead, latency, bandwidth) = match (points, is_mapped, operation) {
        (SwitchPoints::Zen, true, Some(_)) => (5.5e-6, 60e-9, ZCOPY_BANDWIDTH),
        (SwitchPoints::Zen, false, Some(_)) => (9.3e-6, 60e-9, ZCOPY_BANDWIDTH),
        (SwitchPoints::ZenHuge, _, Some(_)) => (3.2e-6, 60e-9, ZCOPY_BANDWIDTH),
        (SwitchPoints::Intel, _, Some(_)) => (0.4e-6, 60e-9, ZCOPY_BANDWIDTH),
        (SwitchPoints::Ucx, _, Some(_)) => (0.5e-6, 60e-9, ZCOPY_BANDWIDTH),
        // The bandwidth makes up for the latency, which would rank us below knem.
        (SwitchPoints::Zen, false, None) => (1e-6, 6e-6, 36e9),
        (SwitchPoints::ZenHuge, false, None) => (1e-6, 2e-6, 23e9),
        (SwitchPoints::Zen | SwitchPoints::ZenHuge, true, None) => (1e-6, 60e-9, 40e9),
        (_, _, None) => (1e-6, 60e-9, ZCOPY_BANDWIDTH),
    };
    Cost {
        overhead,
        latency,
        bandwidth,
    }
}
