//! The ratios as an SVG picture, with a panel for each case.

use super::results::{CaseResult, Results, Row, Status};

const COLUMNS: usize = 3;
const PANEL: (f64, f64) = (400.0, 286.0);
const HEADER: f64 = 56.0;
/// The plotting area, within a panel.
const LEFT: f64 = 52.0;
const RIGHT: f64 = PANEL.0 - 16.0;
const TOP: f64 = 48.0;
const BOTTOM: f64 = PANEL.1 - 90.0;
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9",
];

pub fn svg(results: &Results) -> String {
    let cases = results.cases.iter();
    let cases: Vec<_> = cases
        .filter(|case| case.status != Status::Failed && !case.rows.is_empty())
        .collect();
    let width = PANEL.0 * cases.len().clamp(2, COLUMNS) as f64;
    let height = HEADER + PANEL.1 * cases.len().div_ceil(COLUMNS) as f64;
    let mpi = results.mpi.as_ref().map(|mpi| format!(", {mpi}"));
    let (cpu, cores, mpi) = (&results.cpu, results.cores, mpi.unwrap_or_default());
    let method = format!("Median and quartiles of paired ratios. {cpu}, {cores} cores{mpi}.");
    let title = "How many times faster xpshm is than each rival";
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         viewBox='0 0 {width} {height}' font-family='sans-serif' font-size='11'>\n\
         <rect width='100%' height='100%' fill='white'/>\n"
    );
    svg += &text(16.0, 26.0, "font-size='17' font-weight='bold'", title);
    svg += &text(16.0, 44.0, "fill='#555'", &method);
    for (index, case) in cases.into_iter().enumerate() {
        let x = PANEL.0 * (index % COLUMNS) as f64;
        let y = HEADER + PANEL.1 * (index / COLUMNS) as f64;
        svg += &format!("<g transform='translate({x} {y})'>\n{}</g>\n", panel(case));
    }
    svg + "</svg>\n"
}

/// Rows are evenly spaced across. Ratios go up by powers of two, and always span 1.
struct Axes {
    rows: usize,
    lowest_power: i32,
    highest_power: i32,
}

impl Axes {
    fn around(rows: &[Row]) -> Self {
        let spreads = || rows.iter().flat_map(|row| row.ratios.values());
        let lowest = spreads().map(|spread| spread.q1).fold(0.9, f64::min);
        let highest = spreads().map(|spread| spread.q3).fold(1.1, f64::max);
        Self {
            rows: rows.len(),
            lowest_power: lowest.log2().floor() as i32,
            highest_power: highest.log2().ceil() as i32,
        }
    }

    fn x(&self, row: usize) -> f64 {
        LEFT + (RIGHT - LEFT) * (row as f64 + 0.5) / self.rows as f64
    }

    fn y(&self, ratio: f64) -> f64 {
        let span = f64::from(self.highest_power - self.lowest_power);
        BOTTOM - (BOTTOM - TOP) * (ratio.log2() - f64::from(self.lowest_power)) / span
    }

    fn ticks(&self) -> Vec<f64> {
        let powers = self.lowest_power..=self.highest_power;
        let mut ticks: Vec<_> = powers.map(|power| 2f64.powi(power)).collect();
        if ticks.len() <= 5 {
            let between: Vec<_> = ticks[1..].iter().map(|tick| tick * 0.75).collect();
            ticks.extend(between);
        }
        ticks
    }
}

fn panel(case: &CaseResult) -> String {
    let axes = Axes::around(&case.rows);
    let mut svg = text(LEFT - 36.0, 20.0, "font-weight='bold'", case.title);
    for tick in axes.ticks() {
        let (y, colour) = (axes.y(tick), if tick == 1.0 { "#333" } else { "#ddd" });
        svg += &line((LEFT, y), (RIGHT, y), colour);
        let label = format!("{}×", (tick * 1e3).round() / 1e3);
        svg += &text(LEFT - 6.0, y + 4.0, "text-anchor='end'", &label);
    }
    for (index, row) in case.rows.iter().enumerate() {
        let (x, y) = (axes.x(index) + 4.0, BOTTOM + 12.0);
        let slanted = format!("text-anchor='end' transform='rotate(-35 {x:.1} {y})'");
        svg += &text(x, y, &slanted, &row.point.label());
    }
    for (index, (name, colour)) in case.against.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let fill = format!("fill='{colour}'");
        svg += &text(
            LEFT + 85.0 * index as f64,
            38.0,
            &fill,
            &format!("● vs {name}"),
        );
        svg += &series(&case.rows, name, colour, &axes);
    }
    svg
}

fn series(rows: &[Row], name: &str, colour: &str, axes: &Axes) -> String {
    let mut svg = String::new();
    let median = |index: usize| (axes.x(index), axes.y(rows[index].ratios[name].median));
    for (index, row) in rows.iter().enumerate() {
        let ((x, y), spread) = (median(index), row.ratios[name]);
        if index > 0 && rows[index - 1].point.operation == row.point.operation {
            svg += &line(median(index - 1), (x, y), colour);
        }
        svg += &line((x, axes.y(spread.q1)), (x, axes.y(spread.q3)), colour);
        svg += &format!("<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'/>\n");
    }
    svg
}

fn line((x1, y1): (f64, f64), (x2, y2): (f64, f64), colour: &str) -> String {
    format!("<path d='M{x1:.1} {y1:.1}L{x2:.1} {y2:.1}' stroke='{colour}'/>\n")
}

fn text(x: f64, y: f64, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x='{x:.1}' y='{y:.1}' {attributes}>{content}</text>\n")
}

#[cfg(test)]
mod tests {
    use super::super::results::tests::row;
    use super::*;

    #[test]
    fn wins_stand_above_the_line_and_losses_below_all_within_the_panel() {
        let axes = Axes::around(&[row(8)]);
        let heights = [3.0, 1.0, 0.5].map(|ratio| axes.y(ratio));
        assert!(heights.is_sorted());
        assert!(heights.iter().all(|y| (TOP..=BOTTOM).contains(y)));
    }

    #[test]
    fn text_is_escaped() {
        assert!(text(0.0, 0.0, "", "a<b&c").contains(">a&lt;b&amp;c<"));
    }
}
