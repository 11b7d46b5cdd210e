//! What we tell UCP that our operations cost. It ranks transports by this, and from it works out
//! where eager messages end and rendezvous begins.

use crate::ucx::abi::flags::ep_op;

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
pub fn of_messages(operation: Option<u32>) -> Cost {
    let (overhead, latency, bandwidth) = match operation {
        // All three kinds of message take one copy, but UCP adds one of its own to all but `am_zcopy`.
        // An overhead that outweighs it leaves to `am_short` all that fits, and makes `am_zcopy`
        // the choice for the fragments of the rest.
        Some(ep_op::AM_ZCOPY) => (1.7e-6, 60e-9, 20e9),
        Some(ep_op::AM_BCOPY) => (1.75e-6, 60e-9, 20e9),
        Some(_) => (5e-9, 60e-9, 20e9),
        // Given any latency, the old protocols use rendezvous for all that outgrows one message. So
        // it is counted as the overhead of both ends, which ranks us between `self` and `posix`.
        None => (30e-9, 0.0, 20e9),
    };
    Cost {
        overhead,
        latency,
        bandwidth,
    }
}

/// As [`of_messages`]. UCP takes eager messages to run at 3 GB/s, where the queue does 7 to 40, so the
/// true start-up cost of a microsecond would bring in rendezvous far too early. These figures put
/// the switch where the two were measured to meet: about 30 KiB for mapped memory, and 100 KiB for
/// `process_vm_*`. The old protocols get only to 80 KiB, as more would rank us below knem.
pub fn of_zcopy(has_xpmem: bool, operation: Option<u32>) -> Cost {
    let (overhead, latency, bandwidth) = match (has_xpmem, operation) {
        (true, Some(_)) => (4e-6, 60e-9, 40e9),
        (true, None) => (1e-6, 60e-9, 40e9),
        (false, Some(_)) => (20e-6, 60e-9, 24e9),
        (false, None) => (1e-6, 9.2e-6, 36e9),
    };
    Cost {
        overhead,
        latency,
        bandwidth,
    }
}
