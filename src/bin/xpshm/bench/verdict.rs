//! Many rows summed up: their geometric mean, and the worst of them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::rows::{Medians, Point, Row};

/// Against each other contender, and against the fastest rival of each row.
pub type Scores = BTreeMap<String, Score>;

#[derive(Default, Serialize)]
pub struct Verdict {
    pub overall: Scores,
    /// From the rounds between near cores, in the rows that had enough of them.
    pub near: Scores,
    pub far: Scores,
}

#[derive(Serialize)]
pub struct Score {
    pub cells: usize,
    pub geometric_mean: f64,
    pub worst: Cell,
}

#[derive(Clone, Serialize)]
pub struct Cell {
    pub case: &'static str,
    #[serde(flatten)]
    pub point: Point,
    pub ratio: f64,
}

impl Verdict {
    /// Each row comes with the name of its case.
    pub fn of<'a>(rows: impl Iterator<Item = (&'static str, &'a Row)> + Clone) -> Self {
        let scores = |medians: fn(&Row) -> Option<Medians>| {
            let mut against: BTreeMap<String, Vec<Cell>> = BTreeMap::new();
            for (case, row) in rows.clone() {
                for (name, ratio) in medians(row).into_iter().flatten() {
                    let point = row.point.clone();
                    against
                        .entry(name)
                        .or_default()
                        .push(Cell { case, point, ratio });
                }
            }
            let scored = |(name, cells): (_, Vec<_>)| Some((name, Score::of(&cells)?));
            against.into_iter().filter_map(scored).collect()
        };
        Self {
            overall: scores(|row| Some(row.medians())),
            near: scores(|row| row.near.clone()),
            far: scores(|row| row.far.clone()),
        }
    }
}

impl Score {
    fn of(cells: &[Cell]) -> Option<Self> {
        let logarithms: f64 = cells.iter().map(|cell| cell.ratio.ln()).sum();
        Some(Self {
            cells: cells.len(),
            geometric_mean: (logarithms / cells.len() as f64).exp(),
            worst: cells
                .iter()
                .min_by(|a, b| a.ratio.total_cmp(&b.ratio))?
                .clone(),
        })
    }
}
