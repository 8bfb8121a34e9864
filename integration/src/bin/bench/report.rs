//! Samples, rows, and the table, JSON and plot made of them.

use std::fmt::Write;
use std::time::Instant;

use isoexec_integration::{Value, json};

use crate::client::Result;

/// Milliseconds, sorted.
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn new(mut millis: Vec<f64>) -> Self {
        millis.sort_by(f64::total_cmp);
        Self(millis)
    }

    /// Collects what `sample` returns, `count` times.
    pub fn take(count: usize, sample: impl FnMut(usize) -> Result<f64>) -> Result<Self> {
        (0..count).map(sample).collect::<Result<_>>().map(Self::new)
    }

    pub fn p50(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    /// `None` if there are too few for it to mean anything.
    pub fn p99(&self) -> Option<f64> {
        (self.0.len() >= 50).then(|| self.0[(self.0.len() * 99).div_ceil(100) - 1])
    }
}

/// How many milliseconds `work` took.
pub fn time<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let started = Instant::now();
    work().map(|_| started.elapsed().as_secs_f64() * 1000.0)
}

/// Our samples, and the median of a baseline. They take turns, so that a drift of the machine falls on both.
pub fn in_turns(
    turns: usize,
    mut ours: impl FnMut() -> Result<f64>,
    mut plain: impl FnMut() -> Result<f64>,
) -> Result<(Samples, f64)> {
    let pairs = (0..turns).map(|_| Ok((ours()?, plain()?))).collect::<Result<Vec<_>>>()?;
    let (ours, plain) = pairs.into_iter().unzip();
    Ok((Samples::new(ours), Samples::new(plain).p50()))
}

#[derive(Default)]
pub struct Row {
    name: String,
    unit: &'static str,
    value: f64,
    p99: Option<f64>,
    baseline: Option<(&'static str, f64)>,
    /// For the ratio if there is a baseline, and otherwise for the value.
    target: Option<f64>,
}

impl Row {
    pub fn against(&mut self, name: &'static str, value: f64) -> &mut Self {
        self.baseline = Some((name, value));
        self
    }

    pub fn at_most(&mut self, target: f64) -> &mut Self {
        self.target = Some(target);
        self
    }

    fn ratio(&self) -> Option<f64> {
        self.baseline.map(|(_, baseline)| self.value / baseline)
    }

    /// How much of its target it uses: up to 1 meets it.
    fn share(&self) -> Option<f64> {
        Some(self.ratio().unwrap_or(self.value) / self.target?)
    }
}

#[derive(Default)]
pub struct Report(Vec<Row>);

fn figure(value: f64) -> String {
    format!("{value:.*}", [100.0, 10.0, 0.1].iter().take_while(|&&bound| value.abs() < bound).count())
}

impl Report {
    pub fn timed(&mut self, name: impl Into<String>, samples: &Samples) -> &mut Row {
        let row = self.value(name, samples.p50(), "ms");
        row.p99 = samples.p99();
        row
    }

    pub fn value(&mut self, name: impl Into<String>, value: f64, unit: &'static str) -> &mut Row {
        self.0.push(Row { name: name.into(), unit, value, ..Row::default() });
        self.0.last_mut().expect("one was just added")
    }

    /// In Markdown.
    pub fn table(&self) -> String {
        let cells = |row: &Row| {
            let verdict = if row.share().is_some_and(|share| share > 1.0) { " **missed**" } else { "" };
            [
                row.name.clone(),
                format!("{} {}", figure(row.value), row.unit),
                row.p99.map(figure).unwrap_or_default(),
                row.baseline.map(|(name, value)| format!("{name}: {}", figure(value))).unwrap_or_default(),
                row.ratio().map(figure).unwrap_or_default(),
                row.target.map(|target| format!("{target}{verdict}")).unwrap_or_default(),
            ]
        };
        let head = ["Measure", "Figure", "p99", "Baseline", "Ratio", "Target"].map(String::from);
        let rows: Vec<_> =
            [head, ["---"; 6].map(String::from)].into_iter().chain(self.0.iter().map(cells)).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let line = |row: &[String; 6]| {
            row.iter()
                .enumerate()
                .map(|(column, cell)| format!("| {cell:0$} ", width(column)))
                .collect::<String>()
        };
        rows.iter().map(|row| line(row) + "|\n").collect()
    }

    pub fn json(&self) -> Value {
        let row = |row: &Row| {
            json!({
                "name": row.name, "unit": row.unit, "value": row.value, "p99": row.p99,
                "baseline": row.baseline.map(|(name, value)| json!({"name": name, "value": value})),
                "ratio": row.ratio(), "target": row.target, "met": row.share().map(|share| share <= 1.0),
            })
        };
        self.0.iter().map(row).collect()
    }

    /// An SVG with a bar for each figure that has a target, as a share of that target.
    pub fn plot(&self) -> String {
        let bars: Vec<_> = self.0.iter().filter_map(|row| Some((&row.name, row.share()?.max(0.0)))).collect();
        let height = 40 + 20 * bars.len();
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='900' height='{height}' font-family='sans-serif' font-size='12'>\n\
             <rect width='900' height='{height}' fill='white'/>\n<text x='620' y='18' text-anchor='middle'>target (shorter is better)</text>\n"
        );
        for (index, (name, share)) in bars.into_iter().enumerate() {
            let (y, width, colour) =
                (30 + 20 * index, 220.0 * share.min(2.0), if share > 1.0 { "#c4452d" } else { "#2d7dc4" });
            let _ = writeln!(
                svg,
                "<text x='392' y='{0}' text-anchor='end'>{name}</text><rect x='400' y='{y}' width='{width:.0}' height='14' fill='{colour}'/>\
                 <text x='{1:.0}' y='{0}'>{2:.0}%</text>",
                y + 11,
                405.0 + width,
                share * 100.0
            );
        }
        svg + &format!(
            "<line x1='620' y1='24' x2='620' y2='{}' stroke='black' stroke-dasharray='3'/>\n</svg>\n",
            height - 8
        )
    }
}
