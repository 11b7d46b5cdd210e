//! The ratios as an SVG picture, with a panel for each case.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::results::{CaseResult, Results, Status};
use super::rows::Row;

const COLUMNS: usize = 3;
const PANEL_PIXELS: (usize, usize) = (400, 360);
const HEADER_PIXELS: usize = 56;
const FONT: &str = "sans-serif";
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
];

pub fn svg(results: &Results) -> Result<String> {
    let cases = results.cases.iter();
    let cases: Vec<_> = cases
        .filter(|case| case.status != Status::Failed && !case.rows.is_empty())
        .collect();
    let columns = cases.len().clamp(2, COLUMNS);
    let rows = cases.len().div_ceil(COLUMNS).max(1);
    let width = PANEL_PIXELS.0 * columns;
    let height = HEADER_PIXELS + PANEL_PIXELS.1 * rows;
    let title = "How many times faster xpshm is than each rival";
    let method = format!(
        "Median and quartiles of paired ratios. {}.",
        results.machine()
    );

    let mut svg = String::new();
    {
        let size = (width as u32, height as u32);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let body = page
            .titled(title, (FONT, 22))?
            .titled(&method, (FONT, 14))?;
        for (area, case) in body.split_evenly((rows, columns)).iter().zip(cases) {
            panel(area, case)?;
        }
        page.present()?;
    }
    Ok(svg)
}

/// Rows are evenly spaced across. Heights are the ratios' logarithms, and always span a tie.
fn panel(area: &DrawingArea<SVGBackend, Shift>, case: &CaseResult) -> Result<()> {
    let spreads = || case.rows.iter().flat_map(|row| row.ratios.values());
    let lowest = spreads().map(|spread| spread.q1).fold(0.9, f64::min);
    let highest = spreads().map(|spread| spread.q3).fold(1.1, f64::max);
    let bottom = lowest.log2().floor();
    let end = case.rows.len() + 1;
    let mut chart = ChartBuilder::on(area)
        .caption(case.title, (FONT, 14))
        .margin(12)
        .x_label_area_size(120)
        .y_label_area_size(44)
        .build_cartesian_2d(0..end, bottom..highest.log2().ceil())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_labels(end + 1)
        .x_label_formatter(&|_| String::new())
        .y_labels(6)
        .y_label_formatter(&|y| format!("{:.2}×", y.exp2()))
        .draw()?;
    chart.draw_series(LineSeries::new([(0, 0.0), (end, 0.0)], BLACK))?;

    let placed: Vec<(usize, &Row)> = (1..).zip(&case.rows).collect();
    // The mesh would centre turned labels on the axis.
    let turned = (FONT, 12).into_font().transform(FontTransform::Rotate90);
    chart.draw_series(placed.iter().map(|(x, row)| {
        EmptyElement::at((*x, bottom)) + Text::new(row.point.label(), (4, 8), turned.clone())
    }))?;
    for (name, &colour) in case.against.iter().zip(COLOURS.iter().cycle()) {
        for curve in placed.chunk_by(|a, b| a.1.point.operation == b.1.point.operation) {
            let medians = curve
                .iter()
                .map(|(x, row)| (*x, row.ratios[name].median.log2()));
            chart.draw_series(LineSeries::new(medians, colour.filled()).point_size(3))?;
        }
        let whiskers = placed.iter().map(|(x, row)| {
            let ends = [row.ratios[name].q1, row.ratios[name].q3];
            PathElement::new(ends.map(|ratio| (*x, ratio.log2())), colour)
        });
        chart
            .draw_series(whiskers)?
            .label(format!("vs {name}"))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperLeft).draw()?)
}
