//! A rank that holds UCP workers. The workers of a job are numbered across its ranks.
//!
//! | Command | Effect |
//! |---|---|
//! | `bind` | Stay on one core |
//! | `open FIRST COUNT` | Make these workers, and answer with UCX's version |
//! | `greet COUNT BYTES` | Each exchanges a message with the job's first COUNT workers |
//! | `burst` | In a job of one worker a rank, all greeted: send and receive long bursts |
//! | `rest` | Stop progressing, which goes on after `greet` and `burst` for the sake of slower peers |
//! | `turn ...` | Ranks 0 and 1 time an operation |

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use super::link::{Link, Place, Turn};
use super::ucp::{self, Context, Endpoint, Exchange, Worker};
use super::ucp_turns::Pair;
use super::{bursts, cpus, pattern};

struct Workers {
    context: Context,
    first: usize,
    all: Vec<Worker>,
}

pub(super) fn serve(link: &mut Link, place: &Place, library: &Path) -> Result<()> {
    let (mut workers, mut pair, mut endpoints) = (None, None, Vec::new());
    while let Some(command) = link.command()? {
        match command.word(0) {
            "bind" => {
                cpus::bind(place.rank)?;
                link.answer("")?;
            }
            "open" => {
                let opened = open(place, library, command.number(1)?, command.number(2)?)?;
                link.answer(opened.context.version())?;
                workers = Some(opened);
            }
            "greet" => {
                let workers = workers.as_ref().context("no workers are open")?;
                endpoints = greet(place, workers, command.number(1)?, command.number(2)?)?;
                pair = Some(Pair::new(workers.context, endpoints.clone(), place.rank));
                answer_and_progress(link, workers)?;
            }
            "burst" => {
                for burst in bursts::of_rank(place.rank, endpoints.len() + 1) {
                    // A rank has no endpoint to itself.
                    let endpoint = endpoints[burst.to - usize::from(burst.to > place.rank)];
                    endpoint.burst(place.rank, &burst)?;
                }
                answer_and_progress(link, workers.as_ref().context("no workers are open")?)?;
            }
            "rest" => link.answer("")?,
            _ => {
                let pair = pair.as_mut().context("no peer was greeted")?;
                link.answer(pair.take_turn(&Turn::parse(&command)?)?)?;
            }
        }
    }
    Ok(())
}

fn answer_and_progress(link: &mut Link, workers: &Workers) -> Result<()> {
    link.answer("")?;
    while !link.has_command()? {
        ucp::progress_or_yield(&workers.all);
    }
    Ok(())
}

fn address_file(place: &Place, worker: usize) -> PathBuf {
    place.directory.join(format!("address.{worker}"))
}

fn open(place: &Place, library: &Path, first: usize, count: usize) -> Result<Workers> {
    let context = Context::open(library)?;
    let mut all = Vec::new();
    for number in first..first + count {
        let worker = context.worker()?;
        fs::write(address_file(place, number), worker.address()?)?;
        all.push(worker);
    }
    Ok(Workers {
        context,
        first,
        all,
    })
}

/// A message's tag and pattern are its sender's number.
fn greet(place: &Place, workers: &Workers, count: usize, bytes: usize) -> Result<Vec<Endpoint>> {
    let mut messages = vec![0; workers.all.len() * bytes];
    let mut links = Vec::new();
    let senders = workers.all.iter().zip(messages.chunks_mut(bytes));
    for (own, (worker, message)) in (workers.first..).zip(senders) {
        pattern::fill(message, own as u64);
        for other in (0..count).filter(|&other| other != own) {
            let endpoint = worker.connect(&fs::read(address_file(place, other))?)?;
            links.push((endpoint, (own as u64, &*message), other as u64));
        }
    }
    let mut inboxes = vec![0; links.len() * bytes];
    let mut exchanges: Vec<_> = (links.iter().zip(inboxes.chunks_mut(bytes)))
        .map(|(&(endpoint, outgoing, other), inbox)| Exchange {
            endpoint,
            outgoing,
            incoming: (other, inbox),
        })
        .collect();
    ucp::exchange_all(&workers.all, &mut exchanges)?;
    for Exchange { incoming, .. } in &exchanges {
        pattern::check(incoming.1, incoming.0)?;
    }
    Ok(links.iter().map(|link| link.0).collect())
}
