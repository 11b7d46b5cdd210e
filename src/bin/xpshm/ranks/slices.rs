//! Rank 1 exports arrays, and rank 0 reads and writes unsorted slices of them.

use std::fs;
use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use uct_xpshm::slices::{Export, Remote, Rights};

use super::link::{Link, Place, Timing, Turn};
use super::units::parse_size;
use super::{Unavailable, cpus, pattern};

/// The direction, and then the array: its kind of memory and its size.
pub const OPERATIONS: [&str; 8] = [
    "gather/heap/8m",
    "gather/heap/256m",
    "gather/mapped/8m",
    "gather/mapped/256m",
    "scatter/heap/8m",
    "scatter/heap/256m",
    "scatter/mapped/8m",
    "scatter/mapped/256m",
];

const SLICES: usize = 5000;
/// Calls go through this many lists in turn, so that none finds the last one's slices in the cache.
const LISTS: usize = 64;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Method {
    /// One call for all slices
    Together,
    /// One system call for each
    Singly,
}

/// What the owner of an array tells the other rank.
#[derive(Serialize, Deserialize)]
struct Card {
    key: Vec<u8>,
    pid: i32,
    address: usize,
}

struct Array {
    card: Card,
    remote: Remote,
    lists: Vec<Vec<Range<usize>>>,
    calls: usize,
}

pub(super) fn serve(link: &mut Link, place: &Place, method: Method) -> Result<()> {
    if link.command()?.is_none() {
        return Ok(());
    }
    cpus::bind(place.rank)?;
    let names = OPERATIONS
        .iter()
        .filter_map(|name| name.strip_prefix("gather/"));
    let exports = names
        .filter(|_| place.rank == 1)
        .map(|name| export(place, name));
    let _exports = exports.collect::<Result<Vec<_>>>()?;
    link.answer("")?;

    let mut current: Option<(String, Array)> = None;
    while let Some(command) = link.command()? {
        let turn = Turn::parse(&command)?;
        if place.rank == 1 {
            link.answer(Timing::default())?;
            continue;
        }
        let (direction, name) = turn.operation.split_once('/').context("no array")?;
        let (_, array) = match &mut current {
            Some(known) if known.0 == turn.operation => known,
            other => other.insert((
                turn.operation.clone(),
                Array::open(place, name, turn.bytes)?,
            )),
        };
        link.answer(array.take_turn(method, direction == "gather", &turn)?)?;
    }
    Ok(())
}

fn card_path(place: &Place, name: &str) -> PathBuf {
    place.directory.join(name.replace('/', "."))
}

fn export(place: &Place, name: &str) -> Result<Export> {
    let (kind, size) = name.split_once('/').context("no size")?;
    let mut bytes = vec![0; parse_size(size).map_err(anyhow::Error::msg)?];
    pattern::fill(&mut bytes, 0);
    let export = if kind == "heap" {
        Export::new(bytes, Rights::ReadWrite)?
    } else {
        let export = Export::allocate(bytes.len(), Rights::ReadWrite)?;
        export.write(0, &bytes)?;
        export
    };
    let card = Card {
        key: export.key().into(),
        pid: Pid::this().as_raw(),
        address: export.as_ptr() as usize,
    };
    fs::write(card_path(place, name), serde_json::to_vec(&card)?)?;
    Ok(export)
}

impl Array {
    fn open(place: &Place, name: &str, slice: usize) -> Result<Self> {
        let card: Card = serde_json::from_slice(&fs::read(card_path(place, name))?)?;
        let remote = Remote::open(&card.key).map_err(|error| Unavailable(error.to_string()))?;
        // Each slice has a cell to itself, so that what was scattered can be read back.
        let mut cells: Vec<usize> = (0..remote.len() / (2 * slice)).collect();
        ensure!(cells.len() >= SLICES, "the slices are too long");
        let mut random = fastrand::Rng::with_seed(1);
        let list = |_| {
            let pick = |index| {
                let other = random.usize(index..cells.len());
                cells.swap(index, other);
                let start = cells[index] * 2 * slice + random.usize(..slice) / 8 * 8;
                start..start + slice
            };
            (0..SLICES).map(pick).collect()
        };
        Ok(Self {
            lists: (0..LISTS).map(list).collect(),
            card,
            remote,
            calls: 0,
        })
    }

    fn take_turn(&mut self, method: Method, gathers: bool, turn: &Turn) -> Result<Timing> {
        let mut buffer = vec![0; SLICES * turn.bytes];
        let before = self.calls;
        pattern::fill(&mut buffer, before as u64 + 1);
        let mut repeat = |count| {
            (0..count).try_for_each(|_| {
                self.calls += 1;
                let list = &self.lists[self.calls % LISTS];
                match method {
                    Method::Together if gathers => Ok(self.remote.gather(list, &mut buffer)?),
                    Method::Together => Ok(self.remote.scatter(list, &buffer)?),
                    Method::Singly => self.singly(gathers, list, &mut buffer),
                }
            })
        };
        // Every page is in the mapping before the clock runs.
        if before == 0 && method == Method::Together {
            repeat(2 * LISTS)?;
        }
        let seconds = turn.time(repeat)?;
        let mut expected = vec![0; buffer.len()];
        self.singly(true, &self.lists[self.calls % LISTS], &mut expected)?;
        ensure!(buffer == expected, "wrong bytes arrived");
        Ok(Timing {
            seconds,
            messages: SLICES * turn.iterations,
            payload: (self.calls - before) * buffer.len(),
        })
    }

    fn singly(&self, gathers: bool, list: &[Range<usize>], buffer: &mut [u8]) -> Result<()> {
        let pid = Pid::from_raw(self.card.pid);
        for (range, local) in list.iter().zip(buffer.chunks_mut(list[0].len())) {
            let remote = [RemoteIoVec {
                base: self.card.address + range.start,
                len: range.len(),
            }];
            let moved = match gathers {
                true => process_vm_readv(pid, &mut [IoSliceMut::new(local)], &remote),
                false => process_vm_writev(pid, &[IoSlice::new(local)], &remote),
            };
            moved.map_err(|error| Unavailable(format!("process_vm_* fails here: {error}")))?;
        }
        Ok(())
    }
}
