//! What is measured.

const K: usize = 1 << 10;
const M: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    /// Two MPI ranks, each on its own core.
    MpiPair,
    /// As many MPI ranks as asked, all taking part.
    MpiGroup,
    /// Twice as many MPI ranks as cores, in pairs.
    MpiOversubscribed,
    /// Two of many MPI ranks that have all talked. The others sleep outside MPI.
    MpiCrowd,
    /// At least three MPI senders, and one receiver.
    MpiFanIn,
    /// Two MPI ranks with the shared heap, against two without.
    Allocator,
    /// Two UCP workers.
    UcpPair,
    /// The same, one of them with idle peers.
    UcpIdle,
    /// One UCP worker, and many in another process that send to it.
    UcpSenders,
    Perftest,
    /// Two MPI ranks, against bare `process_vm_*`.
    MpiCeiling,
    /// Two UCP workers, against bare copies through a mapping.
    UcpCeiling,
    /// Two processes and no UCX, against one system call for each slice.
    Slices,
}

impl Setup {
    /// Whether the rivals are stock UCX and the MPI's own shared memory.
    pub fn has_mpi_rivals(self) -> bool {
        use Setup::*;
        matches!(
            self,
            MpiPair | MpiGroup | MpiOversubscribed | MpiCrowd | MpiFanIn
        )
    }
}

pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    pub setup: Setup,
    pub operations: &'static [&'static str],
    pub sizes: &'static [usize],
    /// Whether `--sizes` applies.
    pub any_size: bool,
    pub by_default: bool,
}

const fn case(
    name: &'static str,
    title: &'static str,
    setup: Setup,
    operations: &'static [&'static str],
    sizes: &'static [usize],
) -> Case {
    Case {
        name,
        title,
        setup,
        operations,
        sizes,
        any_size: true,
        by_default: true,
    }
}

impl Case {
    const fn one_size(self) -> Self {
        Self {
            any_size: false,
            ..self
        }
    }

    const fn on_request(self) -> Self {
        Self {
            by_default: false,
            ..self
        }
    }
}

const WHOLE_RANGE: &[usize] = &[
    8,
    256,
    4 * K,
    16 * K,
    64 * K,
    256 * K,
    M,
    4 * M,
    16 * M,
    64 * M,
];
const LARGE: &[usize] = &[64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M];
const SMALL: &[usize] = &[8, 64, 400, 4 * K];

#[rustfmt::skip]
pub static CASES: [Case; 27] = [
    case("latency", "MPI ping-pong, reused malloc buffers", Setup::MpiPair, &["pingpong"],
        &[8, 32, 128, 512, 2 * K, 8 * K, 32 * K, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M]),
    case("rewrite", "MPI ping-pong, sender rewrites and receiver reads", Setup::MpiPair, &["rewrite"],
        &[4 * K, 8 * K, 16 * K, 32 * K, 256 * K, M, 8 * M]),
    case("fresh", "MPI ping-pong, a new buffer for each message", Setup::MpiPair, &["fresh"],
        &[64 * K, M, 8 * M]),
    case("bidirectional", "MPI, both directions at once", Setup::MpiPair, &["exchange"],
        &[8, K, 16 * K, 256 * K, M, 16 * M]),
    case("stream", "MPI message rate and streaming bandwidth", Setup::MpiPair, &["stream"],
        &[8, 128, 512, 2 * K, 8 * K, 32 * K, 256 * K, M, 4 * M, 64 * M]),
    case("exchange", "MPI exchange with both neighbours", Setup::MpiGroup, &["neighbours"],
        WHOLE_RANGE),
    case("alltoall", "MPI_Alltoall", Setup::MpiGroup, &["alltoall"],
        WHOLE_RANGE),
    case("allgather", "MPI_Allgather", Setup::MpiGroup, &["allgather"],
        WHOLE_RANGE),
    case("allreduce", "MPI_Allreduce", Setup::MpiGroup, &["allreduce"],
        WHOLE_RANGE),
    case("bcast", "MPI_Bcast", Setup::MpiGroup, &["bcast"],
        WHOLE_RANGE),
    case("alltoallw", "MPI_Alltoallw of subarrays", Setup::MpiGroup, &["alltoallw"],
        LARGE),
    case("vector", "MPI ping-pong of a strided vector", Setup::MpiPair, &["vector"],
        LARGE),
    case("oversubscribed", "MPI ping-pong, twice as many ranks as cores", Setup::MpiOversubscribed, &["pingpong"],
        &[8, 16 * K, M]),
    case("fan-in", "MPI, many senders to one receiver", Setup::MpiFanIn, &["stream"],
        &[8, 4 * K, 256 * K]),
    case("crowd", "MPI, two of many ranks that have all talked", Setup::MpiCrowd, &["pingpong", "stream"],
        SMALL),
    case("senders", "UCP, many senders in turn", Setup::UcpSenders, &["pingpong-in-turn", "stream-in-turn"],
        SMALL),
    case("put", "UCP put and flush, allocated memory", Setup::UcpPair, &["put"],
        &[8, 4 * K, M]),
    case("get", "UCP get, allocated memory", Setup::UcpPair, &["get"],
        &[8, 4 * K, M]),
    case("atomic", "UCP 64-bit fetch-and-add, allocated memory", Setup::UcpPair, &["fetch-add"],
        &[8]).one_size(),
    case("mapped", "ucx_perftest tag_lat, allocated buffers", Setup::Perftest, &["pingpong"],
        &[M, 64 * M]),
    case("idle", "UCP polling and ping-pong beside idle peers", Setup::UcpIdle, &["poll", "pingpong"],
        &[8]).one_size(),
    case("slices", "5,000 unsorted slices of an array in one call", Setup::Slices, &crate::ranks::slices::OPERATIONS,
        &[256]).one_size(),
    case("compute", "Adding arrays in the shared heap, against malloc's", Setup::Allocator, &["add"],
        &[256 * K, 8 * M, 64 * M]),
    case("transpose", "Transposing an array in the shared heap, against malloc's", Setup::Allocator, &["transpose"],
        &[256 * K, 8 * M, 64 * M]),
    case("allocate", "Allocating, touching and freeing in the shared heap, against malloc", Setup::Allocator, &["allocate"],
        &[64, 64 * K, M, 16 * M, 48 * M]),
    case("ceiling", "MPI ping-pong against bare process_vm_* copies", Setup::MpiCeiling, &["pingpong"],
        LARGE).on_request(),
    case("mapped-ceiling", "UCP ping-pong on allocated buffers against bare copies", Setup::UcpCeiling, &["pingpong"],
        &[8, 64 * K, 256 * K, M, 4 * M, 16 * M, 64 * M]).on_request(),
];

pub const QUICK_CASE: &str = "latency";
pub const QUICK_SIZES: [usize; 4] = [8, 16 * K, M, 16 * M];
