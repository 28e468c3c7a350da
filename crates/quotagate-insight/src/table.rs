//! Rows of text, lined up for a terminal or for Markdown.

use crate::columns::Columns;

/// A heading that starts with `>` aligns its column to the right.
pub(crate) struct Table {
    pub(crate) headings: Vec<&'static str>,
    pub(crate) rows: Vec<Vec<String>>,
}

impl Table {
    pub(crate) fn new(headings: &[&'static str], rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self { headings: headings.to_vec(), rows: rows.into_iter().collect() }
    }

    /// Each cell of a row, and whether it is aligned to the right.
    pub(crate) fn aligned<'a>(&'a self, row: &'a [String]) -> impl Iterator<Item = (&'a String, bool)> {
        row.iter().enumerate().map(|(column, cell)| (cell, self.is_right_aligned(column)))
    }

    fn is_right_aligned(&self, column: usize) -> bool {
        self.headings.get(column).is_some_and(|heading| heading.starts_with('>'))
    }

    pub(crate) fn labels(&self) -> Vec<String> {
        self.headings.iter().map(|heading| heading.trim_start_matches('>').to_owned()).collect()
    }

    pub(crate) fn text(&self) -> String {
        let labels = self.labels();
        let rows = || std::iter::once(&labels).chain(&self.rows);
        let mut columns = Columns::new(labels.len(), usize::MAX);
        rows().for_each(|row| columns.fit(row));
        rows().map(|row| columns.line("  ", self.aligned(row))).collect()
    }

    pub(crate) fn markdown(&self) -> String {
        let line = |row: &Vec<String>| {
            let cells: Vec<String> = row.iter().map(|cell| cell.replace('|', "\\|")).collect();
            format!("| {} |", cells.join(" | "))
        };
        let rule = |column| if self.is_right_aligned(column) { "--:|" } else { "---|" };
        let mut lines = vec![
            line(&self.labels()),
            format!("|{}", (0..self.headings.len()).map(rule).collect::<String>()),
        ];
        lines.extend(self.rows.iter().map(line));
        lines.join("\n")
    }
}
