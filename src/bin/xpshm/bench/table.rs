//! The results as text or as Markdown.

use super::results::{CaseResult, Results, Status};
use super::rows::{FASTEST, HEAP, Medians, Row, STOCK, SUBJECT, Scale};
use super::verdict::{Score, Scores};
use crate::ranks::grid::{self, Style};

const TOLERABLE_OTHER_WORK_CPUS: f64 = 0.15;

pub fn case(case: &CaseResult, style: Style) -> String {
    let (name, title) = (case.name, case.title);
    let ranks = match case.ranks {
        0..=2 => String::new(),
        ranks => format!(" ({ranks} ranks)"),
    };
    let (mut text, indent) = match style {
        Style::Plain => (format!("{name}: {title}{ranks}\n"), "  "),
        Style::Markdown => (format!("### {title}{ranks}\n\n"), ""),
    };
    text += &times(case, style);
    text += &scale(&case.scale, style);
    let reason = case.reason.as_deref().unwrap_or_default();
    let verdict = match (case.status, &case.carried) {
        (Status::Ok, Some(carried)) => format!("UCX {}; {carried}", carried.ucx),
        (Status::Skipped, _) => format!("skipped: {reason}"),
        _ => format!("FAILED: {reason}"),
    };
    text += &format!("{indent}{verdict}\n");
    match case.other_work_cpus {
        Some(cpus) if cpus > TOLERABLE_OTHER_WORK_CPUS && !case.rows.is_empty() => {
            text + &format!("{indent}NOISY: other work kept {cpus:.1} CPUs busy meanwhile\n")
        }
        _ => text,
    }
}

pub fn ending(results: &Results, style: Style) -> String {
    format!("{}\n{}", method(results), verdict(results, style))
}

/// What the figures were measured on, and how.
fn method(results: &Results) -> String {
    let mut text = format!(
        "{}. Times are per message or call. A ratio above 1 means that xpshm is faster.\n\
         Each is the median of {} paired turns of {} ms.\n",
        results.machine(),
        results.launches * results.rounds,
        results.turn_ms,
    );
    if results.huge_pages {
        text += "The buffers of the MPI cases were on huge pages.\n";
    }
    if !results.env.is_empty() {
        text += &format!("xpshm ran with {}\n", results.env.join(" "));
    }
    for (number, changes) in (1..).zip(&results.versus) {
        text += &format!("alt{number} is xpshm with {}\n", changes.join(" "));
    }
    text
}

/// A line for each case, for each distance and for the whole run, which comes last.
fn verdict(results: &Results, style: Style) -> String {
    let whole = &results.verdict;
    let mut against = vec![STOCK.to_owned(), FASTEST.to_owned()];
    against.extend((1..=results.versus.len()).map(|number| format!("alt{number}")));
    let mut heading = vec!["verdict".into(), "cells".into()];
    for name in &against {
        heading.extend([format!("mean vs {name}"), "worst".into(), "at".into()]);
    }

    let mut lines = Vec::new();
    if results.cases.len() > 1 {
        lines.extend(
            results
                .cases
                .iter()
                .map(|case| (case.name, &case.verdict.overall)),
        );
    }
    if !whole.near.is_empty() && !whole.far.is_empty() {
        lines.extend([("near cores", &whole.near), ("far cores", &whole.far)]);
    }
    lines.push(("all", &whole.overall));
    let line = |(title, scores): (&str, &Scores)| {
        let mut cells = vec![title.into(), scores.get(STOCK)?.cells.to_string()];
        for name in &against {
            let Score {
                geometric_mean,
                worst,
                ..
            } = &scores[name];
            let place = match worst.case == title {
                true => worst.point.label(),
                false => format!("{}, {}", worst.case, worst.point.label()),
            };
            cells.extend([ratio(*geometric_mean), ratio(worst.ratio), place]);
        }
        Some(cells)
    };
    grid::table(style, heading, lines.into_iter().filter_map(line).collect())
}

fn times(case: &CaseResult, style: Style) -> String {
    let others = &case.against;
    let rivals = others
        .iter()
        .filter(|name| !name.starts_with("alt") && *name != HEAP);
    let has_fastest = rivals.count() > 1;
    let has_operations = case.rows.iter().any(|row| row.point.names_operation);
    let first = if has_operations { "" } else { "size" };
    let mut heading = vec![first.into(), "rate".into(), SUBJECT.into()];
    heading.extend(others.iter().cloned());
    heading.extend(others.iter().map(|name| format!("vs {name}")));
    heading.extend(has_fastest.then(|| "vs fastest".into()));
    heading.push("quartiles".into());
    let has_heap = others.iter().any(|name| name == HEAP);
    heading.extend(has_heap.then(|| "heap vs fastest".into()));
    let occurred = |at: fn(&Row) -> &Option<Medians>| case.rows.iter().any(|row| at(row).is_some());
    let mut split_against = Vec::new();
    if occurred(|row| &row.near) && occurred(|row| &row.far) {
        let shown = others
            .iter()
            .filter(|name| *name == STOCK || name.starts_with("alt"));
        split_against.extend(
            shown
                .map(String::as_str)
                .chain(has_fastest.then_some(FASTEST)),
        );
    }
    heading.extend(
        split_against
            .iter()
            .map(|name| format!("{name}: near, far")),
    );

    let line = |row: &Row| {
        let mut cells = vec![row.point.label(), rate(row), time(row.ns[SUBJECT])];
        cells.extend(others.iter().map(|name| time(row.ns[name])));
        cells.extend(others.iter().map(|name| ratio(row.ratios[name].median)));
        cells.extend(has_fastest.then(|| ratio(row.ratio)));
        let spread = row.ratios[&row.fastest];
        cells.push(format!("{:.2}–{:.2}", spread.q1, spread.q3));
        cells.extend(row.heap_ratio.map(ratio));
        for &name in &split_against {
            let halves = [&row.near, &row.far].map(|medians| match medians {
                Some(medians) => format!("{:.2}", medians[name]),
                None => "   -".into(),
            });
            cells.push(halves.join(", "));
        }
        cells
    };
    grid::table(style, heading, case.rows.iter().map(line).collect())
}

fn scale(scale: &[Scale], style: Style) -> String {
    let heading = [
        "",
        "start-up",
        "hub Pss",
        "hub fds",
        "hub mappings",
        "Pss a peer",
        "fds a peer",
    ];
    let line = |Scale {
                    idle_peers,
                    contender,
                    cost,
                }: &Scale| {
        vec![
            format!("{contender}, {idle_peers} idle"),
            time(cost.start_up_ms * 1e6),
            format!("{:.0} KiB", cost.hub_pss_kib),
            format!("{:.0}", cost.hub_descriptors),
            format!("{:.0}", cost.hub_mappings),
            format!("{:.0} KiB", cost.peer_pss_kib),
            format!("{:.1}", cost.peer_descriptors),
        ]
    };
    let heading = heading.map(String::from).into();
    grid::table(style, heading, scale.iter().map(line).collect())
}

fn ratio(ratio: f64) -> String {
    format!("{ratio:.2}×")
}

/// The plugin's messages a second while they are small, and its bandwidth after that.
fn rate(row: &Row) -> String {
    let ns = row.ns[SUBJECT];
    match row.point.bytes {
        ..=128 => format!("{} M/s", three_digits(1e3 / ns)),
        bytes => format!("{} GB/s", three_digits(bytes as f64 / ns)),
    }
}

fn time(ns: f64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")];
    let unit = units.into_iter().find(|(scale, _)| ns >= scale * 0.9995);
    let (scale, unit) = unit.unwrap_or((1.0, "ns"));
    format!("{} {unit}", three_digits(ns / scale))
}

fn three_digits(figure: f64) -> String {
    let decimals = usize::from(figure < 99.95) + usize::from(figure < 9.995);
    format!("{figure:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::super::rows::tests::row;
    use super::*;

    #[test]
    fn times_have_three_digits_and_a_fitting_unit() {
        let texts = [7.123, 99.96, 999.6, 12_340.0, 5e6].map(time);
        assert_eq!(
            texts,
            ["7.12 ns", "100 ns", "1.00 µs", "12.3 µs", "5.00 ms"]
        );
    }

    #[test]
    fn a_case_that_saw_both_distances_shows_each() {
        let mut rows = vec![row(8), row(16)];
        rows[0].near = rows[0].far.take();
        let against = vec!["ucx".into(), "ob1".into()];
        let text = times(
            &CaseResult {
                against,
                rows,
                ..CaseResult::default()
            },
            Style::Plain,
        );
        let words = Vec::from_iter(text.split_whitespace()).join(" ");
        for part in [
            "ucx: near, far fastest: near, far",
            "3.00, - 2.00, - 16 B",
            "-, 3.00 -, 2.00",
        ] {
            assert!(words.contains(part), "{text}");
        }
    }

    #[test]
    fn markdown_shows_each_rival_and_the_fastest() {
        let case = CaseResult {
            against: vec!["ucx".into(), "ob1".into()],
            rows: vec![row(2048)],
            ..CaseResult::default()
        };
        assert_eq!(
            times(&case, Style::Markdown),
            "| size  |      rate |   xpshm |     ucx |     ob1 | vs ucx | vs ob1 | vs fastest | quartiles |\n\
             |-------|-----------|---------|---------|---------|--------|--------|------------|-----------|\n\
             | 2 KiB | 2.05 GB/s | 1.00 µs | 3.00 µs | 2.00 µs |  3.00× |  2.00× |      2.00× | 2.00–2.00 |\n\n"
        );
    }
}
