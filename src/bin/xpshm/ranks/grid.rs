//! Lays cells out in columns.

/// A heading and rows. The first column is text, and the others are figures.
pub struct Grid(pub Vec<Vec<String>>);

impl Grid {
    pub fn plain(&self) -> String {
        let line = |cells: Vec<String>| format!("  {}\n", cells.join("  ").trim_end());
        self.padded().map(line).collect()
    }

    pub fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let mut lines: Vec<_> = self.0.iter().cloned().map(line).collect();
        lines.insert(1, format!("|---|{}\n", "--:|".repeat(self.0[0].len() - 1)));
        lines.concat()
    }

    fn padded(&self) -> impl Iterator<Item = Vec<String>> {
        let pad = |(column, cell): (usize, &String)| {
            let widths = self.0.iter().map(|row| row[column].chars().count());
            let width = widths.max().unwrap_or(0);
            match column {
                0 => format!("{cell:<width$}"),
                _ => format!("{cell:>width$}"),
            }
        };
        let rows = self.0.iter();
        rows.map(move |row| row.iter().enumerate().map(pad).collect())
    }
}
