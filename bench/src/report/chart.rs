//! The grid's chart: panels of horizontal bars, each on a linear scale from zero.

use super::table::Cell;

const LABELS_WIDTH: usize = 200;
const PANEL_WIDTH: usize = 220;
const LONGEST_BAR: f64 = 150.0;
const TOP: usize = 66;
const ROW_HEIGHT: usize = 24;

pub struct Panel {
    pub title: String,
    /// One for each label.
    pub values: Vec<Option<f64>>,
}

/// The bar labelled `highlight` is coloured. The background is opaque, so that a dark page suits it.
pub fn draw(title: &str, labels: &[&str], highlight: &str, panels: &[Panel]) -> String {
    let width = LABELS_WIDTH + PANEL_WIDTH * panels.len().max(2);
    let height = TOP + ROW_HEIGHT * labels.len() + 10;
    let text = |x: f64, y: usize, style: &str, text: &str| {
        format!(r#"<text x="{x:.0}" y="{y}"{style}>{text}</text>"#)
    };
    let bold = r#" font-weight="bold""#;

    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" role="img" font-family="sans-serif" font-size="13" fill="#222">"##
        ),
        format!("<title>{title}</title>"),
        r##"<rect width="100%" height="100%" fill="#fff"/>"##.into(),
        text(12.0, 24, bold, title),
    ];

    for (row, &label) in labels.iter().enumerate() {
        let (style, colour) = if label == highlight {
            (bold, "#0b6bcb")
        } else {
            ("", "#a9b1ba")
        };
        let y = TOP + ROW_HEIGHT * row;
        parts.push(text(12.0, y + 13, style, label));

        for (column, panel) in panels.iter().enumerate() {
            let x = (LABELS_WIDTH + PANEL_WIDTH * column) as f64;
            if row == 0 {
                parts.push(text(x, TOP - 12, bold, &panel.title));
            }

            let Some(value) = panel.values[row] else {
                continue;
            };
            let longest = panel.values.iter().flatten().copied().fold(value, f64::max);
            let bar = (value / longest * LONGEST_BAR).max(1.0);
            parts.push(format!(
                r#"<rect x="{x}" y="{y}" width="{bar:.1}" height="17" fill="{colour}"/>"#
            ));
            parts.push(text(
                x + bar + 5.0,
                y + 13,
                style,
                &Cell::from(value).text(),
            ));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
