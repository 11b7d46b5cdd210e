//! The minimum, mean and maximum over a node's ranks.

use serde::Serialize;

use crate::ranks::footprint::Footprint;
use crate::ranks::grid::{self, Style};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Range {
    pub min: u64,
    pub avg: f64,
    pub max: u64,
}

#[derive(Serialize)]
pub struct Summary {
    pub pss_kib: Range,
    plugin_pss_kib: Range,
    rss_kib: Range,
    page_tables_kib: Range,
    mappings: Range,
    descriptors: Range,
}

impl Summary {
    fn of(ranks: &[Footprint]) -> Self {
        let range = |figure: fn(&Footprint) -> u64| Range {
            min: ranks.iter().map(figure).min().unwrap_or(0),
            avg: ranks.iter().map(figure).sum::<u64>() as f64 / ranks.len() as f64,
            max: ranks.iter().map(figure).max().unwrap_or(0),
        };
        Self {
            pss_kib: range(|rank| rank.pss_kib),
            plugin_pss_kib: range(|rank| rank.plugin_pss_kib),
            rss_kib: range(|rank| rank.rss_kib),
            page_tables_kib: range(|rank| rank.page_tables_kib),
            mappings: range(|rank| rank.mappings),
            descriptors: range(|rank| rank.descriptors),
        }
    }

    fn lines(&self) -> [(&'static str, Range); 6] {
        [
            ("Pss, KiB", self.pss_kib),
            ("  the plugin's share", self.plugin_pss_kib),
            ("Rss, KiB", self.rss_kib),
            ("page tables, KiB", self.page_tables_kib),
            ("mappings", self.mappings),
            ("descriptors", self.descriptors),
        ]
    }
}

/// One rank after start-up, after all pairs have talked, and after bursts.
pub type History = [Footprint; 3];

const TITLES: [&str; 3] = [
    "after start-up",
    "after all pairs talked",
    "after long bursts",
];

#[derive(Serialize)]
pub struct Stages {
    after_init: Summary,
    pub after_wireup: Summary,
    pub after_bursts: Summary,
}

impl Stages {
    pub fn of(ranks: impl IntoIterator<Item = History> + Clone) -> Self {
        let stage = |stage: usize| {
            let footprints = ranks.clone().into_iter().map(|rank| rank[stage]);
            Summary::of(&Vec::from_iter(footprints))
        };
        Self {
            after_init: stage(0),
            after_wireup: stage(1),
            after_bursts: stage(2),
        }
    }

    fn each(&self) -> [&Summary; 3] {
        [&self.after_init, &self.after_wireup, &self.after_bursts]
    }
}

/// Every stage of each named run, side by side.
pub fn table(runs: &[(&str, &Stages)]) -> String {
    let mut rows = Vec::new();
    for (stage, title) in TITLES.iter().enumerate() {
        let mut heading = vec![title.to_string()];
        for (name, _) in runs {
            heading.extend([format!("{name}: min"), "mean".into(), "max".into()]);
        }
        rows.push(heading);
        let lines: Vec<_> = runs.iter().map(|run| run.1.each()[stage].lines()).collect();
        for (index, (label, _)) in lines[0].iter().enumerate() {
            let mut row = vec![format!("  {label}")];
            for Range { min, avg, max } in lines.iter().map(|lines| lines[index].1) {
                row.extend([min.to_string(), format!("{avg:.0}"), max.to_string()]);
            }
            rows.push(row);
        }
    }
    grid::table(Style::Plain, rows.remove(0), rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_summed_up() {
        let ranks = [30, 10, 25, 10].map(|pss_kib| Footprint {
            pss_kib,
            ..Footprint::default()
        });
        let Range { min, avg, max } = Summary::of(&ranks).pss_kib;
        assert_eq!((min, avg, max), (10, 18.75, 30));
    }
}
