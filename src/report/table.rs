//! Renders plain aligned tables with one row on each line.

use comfy_table::{ColumnConstraint, Row, Table, Width, presets};

use crate::console::{self, Screen, escape};

/// The most characters of free text, such as a command, that [`shorten`] keeps.
const MAX_TEXT_WIDTH: usize = 60;

/// On a narrow terminal, the last column is cut down to this width. With less room it is hidden.
const MIN_COLUMN_WIDTH: usize = 12;

/// Renders a table. Every cell is escaped, and an empty one is written `-`. On a terminal, the
/// table is cut to the terminal's width and states are in colour.
pub fn render<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    render_rows(&header, rows.into_iter().map(Vec::from))
}

/// Does the same, and leaves out each of the last `optional` columns that is empty in every row.
pub fn render_sparse<const N: usize>(
    header: [&str; N],
    optional: usize,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let is_shown =
        |column: &usize| column + optional < N || rows.iter().any(|it| !it[*column].is_empty());
    let shown: Vec<_> = (0..N).filter(is_shown).collect();
    let header: Vec<_> = shown.iter().map(|column| header[*column]).collect();
    let cells =
        |mut row: [String; N]| shown.iter().map(|it| std::mem::take(&mut row[*it])).collect();
    render_rows(&header, rows.into_iter().map(cells))
}

fn render_rows(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let cell = |text: String| if text.is_empty() { "-".to_owned() } else { escape(&text) };
    let rows: Vec<Vec<_>> = rows.map(|row| row.into_iter().map(cell).collect()).collect();
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    for cells in &rows {
        let mut row = Row::from(cells);
        row.max_height(1);
        table.add_row(row);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let Some(Screen { width, colour, .. }) = console::screen() else { return table.trim_fmt() };
    fit(&mut table, width);
    let Some(state) = header.iter().position(|name| *name == "STATE").filter(|_| colour) else {
        return table.trim_fmt();
    };
    let text = table.trim_fmt();
    let states = std::iter::once("").chain(rows.iter().map(|row| row[state].as_str()));
    text.lines()
        .zip(states)
        .map(|(line, state)| colour_state(line, state))
        .collect::<Vec<_>>()
        .join("\n")
}

/// Cuts or hides columns, from the right, until the table fits `width`.
fn fit(table: &mut Table, width: usize) {
    let (mut left, widths) = (Some(width), table.column_max_content_widths());
    for (column, wanted) in table.column_iter_mut().zip(widths) {
        let wanted = usize::from(wanted);
        match left {
            Some(room) if room >= wanted => {}
            Some(room @ MIN_COLUMN_WIDTH..) => drop(
                column.set_constraint(ColumnConstraint::Absolute(Width::Fixed(room as u16 + 2))),
            ),
            _ => drop(column.set_constraint(ColumnConstraint::Hidden)),
        }
        left = left.and_then(|room| room.checked_sub(wanted + 2));
    }
}

/// Colours the first occurrence of `state` in a row. That is the right one, because the state's
/// column comes before any free text.
fn colour_state(line: &str, state: &str) -> String {
    let colour = match state {
        "" => return line.to_owned(),
        "ERROR_FINISHED" | "LOST" => 31,
        "FINISHED" | "FINALIZED" | "INITIALIZED" => 32,
        "RUNNING" | "WIRING_UP" | "STARTED" | "STARTING" => 36,
        _ => 33,
    };
    line.replacen(state, &format!("\x1b[{colour}m{state}\x1b[0m"), 1)
}

/// Cuts long text, and marks the cut with `...`.
pub fn shorten(text: &str) -> String {
    match text.char_indices().nth(MAX_TEXT_WIDTH) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
