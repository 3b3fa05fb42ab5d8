//! A bench as SVG: a panel for each of the three figures, with both axes logarithmic.

use crate::command::orders::Row;
use crate::command::output::bytes;

const PANEL: f64 = 340.0;
const LEFT: f64 = 70.0;
const WIDTH: f64 = 240.0;
const BOTTOM: f64 = 290.0;
const HEIGHT: f64 = 220.0;
const MOST_LABELS: usize = 4;

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    format!("<text x=\"{x:.0}\" y=\"{y:.0}\" text-anchor=\"{anchor}\">{text}</text>\n")
}

fn panel(left: f64, name: &str, points: &[(usize, f64)]) -> String {
    let span = |values: Vec<f64>| {
        let (least, most) =
            values.iter().fold((f64::MAX, f64::MIN), |(least, most), &each| (least.min(each), most.max(each)));
        (least.floor(), (most.ceil() - least.floor()).max(1.0))
    };
    let across = |size: usize| (size.max(1) as f64).log2();
    let (first, octaves) = span(points.iter().map(|&(size, _)| across(size)).collect());
    let (lowest, decades) = span(points.iter().map(|&(_, value)| value.log10()).collect());
    let x = |size: usize| left + (across(size) - first) / octaves * WIDTH;
    let y = |power: f64| BOTTOM - (power - lowest) / decades * HEIGHT;
    let mut parts = label(left, BOTTOM - HEIGHT - 14.0, "start", name);
    for power in (0..=decades as i32).map(|step| lowest as i32 + step).filter(|_| !points.is_empty()) {
        let at = y(power.into());
        parts += &format!("<path d=\"M{left} {at:.0}h{WIDTH}\" stroke=\"#ddd\"/>\n");
        let text = if power > 4 {
            format!("1e{power}")
        } else {
            format!("{:.*}", (-power).max(0) as usize, 10f64.powi(power))
        };
        parts += &label(left - 6.0, at + 4.0, "end", &text);
    }
    for &(size, _) in points.iter().step_by(points.len().div_ceil(MOST_LABELS).max(1)) {
        parts += &label(x(size), BOTTOM + 20.0, "middle", &bytes(size as u64));
    }
    let places: Vec<_> = points.iter().map(|&(size, value)| (x(size), y(value.log10()))).collect();
    parts.extend(
        places.iter().map(|(x, y)| format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3\" fill=\"#0072b2\"/>\n")),
    );
    let line: String = places.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
    parts + &format!("<polyline points=\"{line}\" fill=\"none\" stroke=\"#0072b2\" stroke-width=\"2\"/>\n")
}

pub fn svg(title: &str, rows: &[Row]) -> String {
    let panels =
        ["Latency, microseconds", "Bandwidth, MB/s", "Messages a second"].into_iter().enumerate().map(|(at, name)| {
            let point =
                |row: &Row| (row.bytes, [row.latency_us, row.megabytes_per_second, row.messages_per_second][at]);
            let mut points: Vec<_> = rows.iter().map(point).filter(|&(_, value)| value > 0.0).collect();
            points.sort_by_key(|&(size, _)| size);
            panel(LEFT + at as f64 * PANEL, name, &points)
        });
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 1030 330\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"1030\" height=\"330\" fill=\"white\"/>\n{}{}</svg>\n",
        label(LEFT, 24.0, "start", title),
        panels.collect::<String>()
    )
}
