//! Tables whose first column is text, and whose others are figures.

use comfy_table::{CellAlignment, Table, presets};

#[derive(Clone, Copy)]
pub enum Style {
    Plain,
    Markdown,
}

/// Empty if there are no rows.
pub fn table(style: Style, heading: Vec<String>, rows: Vec<Vec<String>>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let (preset, padding, ending) = match style {
        Style::Plain => (presets::NOTHING, (2, 0), "\n"),
        Style::Markdown => (presets::ASCII_MARKDOWN, (1, 1), "\n\n"),
    };
    let mut table = Table::new();
    table.load_preset(preset).set_header(heading).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding(padding);
        if index > 0 {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + ending
}
