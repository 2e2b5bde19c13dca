//! Keeps the table in docs/performance.md, and the chart that is drawn from that table.

use std::fmt::Write;
use std::fs;

use crate::paired::Row;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.md");
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/performance.svg");
const TABLE_START: &str = "| group | case | tidegate | each peer ÷ tidegate |\n|---|---|--:|---|\n";

/// The rows that the chart shows, each against its first peer.
const CHARTED: [(&str, &str); 12] = [
    ("limiter", "admit, 1 thread"),
    ("limiter", "admit, 2 threads"),
    ("limiter", "admit, 2 threads, with work"),
    ("limiter", "deny and read the wait"),
    ("sharded", "admit, 2 threads"),
    ("keyed", "IpAddr, 1k, uniform, 1 thread"),
    ("keyed", "IpAddr, 1M, uniform, 1 thread"),
    ("keyed", "String, 10M, uniform, 1 thread"),
    ("keyed", "IpAddr, 1M, all new, 1 thread"),
    ("batch", "64 addresses, 1M, known, 1 thread"),
    ("quotas", "two limits, 1k strings, 1 thread"),
    ("tower", "added to an admitted request, two headers, 1 thread"),
];

/// Replaces those of the page's rows that were measured. It adds none.
pub fn publish(rows: &[Row]) {
    let page = fs::read_to_string(PAGE).unwrap();
    let (text, table) = page.split_once(TABLE_START).expect("the page ends with the table");
    let mut lines: Vec<String> = table.lines().map(String::from).collect();
    for row in rows {
        let start = format!("| {} | {} |", row.group, row.case);
        if let Some(line) = lines.iter_mut().find(|line| line.starts_with(&start)) {
            *line = format!("{start} {} | {} |", row.ours, row.peers());
        }
    }
    fs::write(PAGE, format!("{text}{TABLE_START}{}\n", lines.join("\n"))).unwrap();
    fs::write(CHART, chart(&lines)).unwrap();
}

fn first_peer<'a>(lines: &'a [String], (group, case): (&str, &str)) -> Option<(&'a str, f64)> {
    let cells =
        lines.iter().find_map(|line| line.strip_prefix(&format!("| {group} | {case} |")))?;
    let (peer, ratio) = cells.split('|').nth(1)?.split('×').next()?.trim().rsplit_once(' ')?;
    Some((peer, ratio.parse().ok()?))
}

fn chart(lines: &[String]) -> String {
    let x = |ratio: f64| 400.0 + 50.0 * ratio.log2();
    let bottom = 50 + 26 * CHARTED.len();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 860 {}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='24' font-weight='bold'>Times as fast as the peer (log scale; 1× is a tie)</text>\n",
        bottom + 30
    );
    for tick in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0] {
        let (x, below) = (x(tick), bottom + 18);
        writeln!(svg, "<path d='M{x} 42V{bottom}' stroke='#ddd'/><text x='{x}' y='{below}' text-anchor='middle'>{tick}×</text>").unwrap();
    }
    for (index, row) in CHARTED.into_iter().enumerate() {
        let Some((peer, ratio)) = first_peer(lines, row) else { continue };
        let (y, left, right) = (50 + 26 * index, x(ratio.min(1.0)), x(ratio.max(1.0)));
        let (baseline, colour) = (y + 13, if ratio >= 1.0 { "#1f77b4" } else { "#d62728" });
        writeln!(svg, "<text x='12' y='{baseline}'>{}: {}</text>", row.0, row.1).unwrap();
        writeln!(
            svg,
            "<rect x='{left:.1}' y='{y}' width='{:.1}' height='17' fill='{colour}'/>",
            right - left
        )
        .unwrap();
        writeln!(svg, "<text x='{:.1}' y='{baseline}'>{ratio:.2}× {peer}</text>", right + 6.0)
            .unwrap();
    }
    svg + "</svg>\n"
}
