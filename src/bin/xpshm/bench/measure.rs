//! Keeps a case's contenders alive together, and has them take short turns.

use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use super::args::Effort;
use super::distance::{self, Flight};
use super::lineup::{self, Contender};
use super::rows::{Cost, Point};
use super::tools::Tools;
use crate::ranks::carried::Carried;
use crate::ranks::job::{Job, Timing};

/// One lucky turn must not make the next one endless.
const MOST_GROWTH: f64 = 16.0;

/// All that one contender did.
#[derive(Clone, Default)]
pub struct Record {
    /// Seconds per message, for each point and round.
    pub times: Vec<Vec<f64>>,
    pub costs: Vec<Cost>,
    pub reports: Vec<String>,
    payload: u64,
}

impl Record {
    /// Fails unless the plugin carried all that was sent.
    pub fn confirm(&self) -> Result<()> {
        let mut carried = Carried::default();
        carried.add(&self.reports)?;
        carried.confirm(self.payload)
    }
}

/// Each contender's record, and for each point and round the flight of a cache line.
pub fn measure(
    contenders: &[Contender],
    points: &[Point],
    tools: &Tools,
    effort: Effort,
    progress: &ProgressBar,
) -> Result<(Vec<Record>, Vec<Vec<Flight>>)> {
    let mut flights = vec![Vec::new(); points.len()];
    let blank = Record {
        times: vec![Vec::new(); points.len()],
        ..Record::default()
    };
    let mut records = vec![blank; contenders.len()];
    let mut iterations = vec![vec![1; points.len()]; contenders.len()];
    let largest = points.iter().map(|point| point.bytes).max().unwrap_or(0);
    lineup::check_room(contenders, largest)?;
    for launch in 0..effort.launches {
        progress.set_message(format!("launch {}: starting", launch + 1));
        let mut players = Vec::new();
        for (contender, record) in contenders.iter().zip(&mut records) {
            let started = contender.start(tools, largest);
            let (job, cost) = started.with_context(|| contender.name.clone())?;
            record.costs.extend(cost);
            players.push(Player {
                contender,
                job,
                record,
                turn: effort.turn,
            });
        }
        for Player { contender, job, .. } in &mut players {
            let gathered = job.gather(contender.players());
            gathered.with_context(|| contender.name.clone())?;
        }
        for (index, point) in points.iter().enumerate() {
            progress.set_message(format!("launch {}: {}", launch + 1, point.label()));
            share_out_pages(&mut players, point)?;
            for (player, iterations) in players.iter_mut().zip(&mut iterations) {
                player.settle(point, &mut iterations[index])?;
            }
            let mut flight = distance::line_flight();
            for round in 0..effort.rounds {
                for who in order(launch * effort.rounds + round, contenders.len()) {
                    let time = players[who].take_turn(point, &mut iterations[who][index])?;
                    players[who].record.times[index].push(time);
                }
                let before = std::mem::replace(&mut flight, distance::line_flight());
                flights[index].push([before, flight]);
            }
            progress.inc(1);
        }
        finish(players)?;
    }
    Ok((records, flights))
}

/// Whoever touches its buffers first gets the kernel's scattered pages, and copies up to a quarter slower.
/// So all touch theirs a little at a time.
fn share_out_pages(players: &mut [Player], point: &Point) -> Result<()> {
    for percent in (0..=100).step_by(2) {
        let command = format!("touch {} {} {percent}", point.operation, point.bytes);
        for who in order(percent / 2, players.len()) {
            let Player { contender, job, .. } = &mut players[who];
            if contender.is_mpi() {
                let touched = job.ask(contender.players(), |_| command.clone());
                touched.with_context(|| contender.name.clone())?;
            }
        }
    }
    Ok(())
}

/// Each contender takes each place in turn, and every other cycle runs backwards.
fn order(round: usize, count: usize) -> impl Iterator<Item = usize> {
    let backwards = count > 2 && (round / count) % 2 == 1;
    (0..count).map(move |place| (round + if backwards { count - 1 - place } else { place }) % count)
}

/// Launchers are slow to end, so they end together.
fn finish(mut players: Vec<Player>) -> Result<()> {
    for player in &mut players {
        player.job.dismiss();
    }
    for player in players {
        let reports = player.job.finish();
        let reports = reports.with_context(|| player.contender.name.clone())?;
        if player.contender.uses_plugin() {
            player.record.reports.extend(reports);
        }
    }
    Ok(())
}

struct Player<'a> {
    contender: &'a Contender,
    job: Job,
    record: &'a mut Record,
    turn: Duration,
}

impl Player<'_> {
    /// Takes turns that do not count, until its buffers are warm and a turn has the right length.
    fn settle(&mut self, point: &Point, iterations: &mut usize) -> Result<()> {
        // What an earlier launch found needs only a short turn to confirm it.
        *iterations = iterations.div_ceil(4);
        loop {
            let before = *iterations;
            self.take_turn(point, iterations)?;
            if *iterations < before * MOST_GROWTH as usize {
                return Ok(());
            }
        }
    }

    /// Returns the slowest rank's seconds per message, and fits `iterations` to the next turn.
    fn take_turn(&mut self, point: &Point, iterations: &mut usize) -> Result<f64> {
        let command = format!("turn {} {} {iterations}", point.operation, point.bytes);
        let what = || format!("{} at {}", self.contender.name, point.label());
        let answers = self.job.ask(self.contender.players(), |_| command.clone());
        let mut slowest = Timing::default();
        for answer in answers.with_context(what)? {
            let timing = Timing::parse(&answer)?;
            self.record.payload += timing.payload as u64;
            if timing.messages > 0 && timing.seconds >= slowest.seconds {
                slowest = timing;
            }
        }
        let growth = (self.turn.as_secs_f64() / slowest.seconds).min(MOST_GROWTH);
        *iterations = ((*iterations as f64 * growth) as usize).max(1);
        Ok(slowest.seconds / slowest.messages as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everyone_runs_once_a_round_and_in_every_place_equally() {
        for count in 2..6 {
            let mut places = vec![vec![0; count]; count];
            for round in 0..2 * count {
                let mut seen: Vec<_> = order(round, count).collect();
                for (place, &who) in seen.iter().enumerate() {
                    places[who][place] += 1;
                }
                seen.sort();
                assert_eq!(seen, Vec::from_iter(0..count));
            }
            assert_eq!(places, vec![vec![2; count]; count]);
        }
    }
}
