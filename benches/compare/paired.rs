//! Interleaves the contenders, so that noise affects them all equally.

use std::time::Duration;

use crate::shared::{Contender, Driver};

const ROUNDS: usize = 11;
const ROUND: Duration = Duration::from_millis(15);

pub struct Row {
    pub group: String,
    pub case: String,
    /// In the case's unit. Lower is better.
    pub ours: String,
    /// Each peer's name, and the median over the rounds of its value divided by ours.
    pub ratios: Vec<(String, f64)>,
}

pub struct Paired {
    filters: Vec<String>,
    pub rows: Vec<Row>,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Row {
    pub fn peers(&self) -> String {
        let peers = self
            .ratios
            .iter()
            .map(|(name, ratio)| format!("{name} {ratio:.*}×", usize::from(*ratio < 100.0) * 2));
        peers.collect::<Vec<_>>().join("; ")
    }
}

impl Paired {
    pub fn new(filters: Vec<String>) -> Self {
        Self { filters, rows: Vec::new() }
    }

    pub fn is_selected(&self, group: &str, case: &str) -> bool {
        self.filters.is_empty()
            || self.filters.iter().any(|filter| format!("{group}: {case}").contains(filter))
    }

    /// Runs `round` repeatedly. It returns one value for each name, ours first.
    pub fn measure(
        &mut self,
        (group, case): (&str, &str),
        (unit, rounds): (&str, usize),
        names: &[&str],
        mut round: impl FnMut() -> Vec<f64>,
    ) {
        if !self.is_selected(group, case) {
            return;
        }
        let rounds: Vec<_> = (0..rounds).map(|_| round()).collect();
        let ours = median(rounds.iter().map(|values| values[0]).collect());
        let ratio =
            |peer: usize| median(rounds.iter().map(|values| values[peer] / values[0]).collect());
        let decimals = [100.0, 1.0].iter().filter(|bound| ours.abs() < **bound).count();
        let row = Row {
            group: group.into(),
            case: case.into(),
            ours: format!("{ours:.decimals$} {unit}"),
            ratios: (1..names.len()).map(|peer| (names[peer].into(), ratio(peer))).collect(),
        };
        println!("{:<58} {:>11}  {}", format!("{group}: {case}"), row.ours, row.peers());
        self.rows.push(row);
    }

    /// As `race`, counting only the time that each contender adds to `baseline`.
    pub fn race_over<'a>(
        &mut self,
        group: &str,
        case: &str,
        baseline: Option<Contender<'a>>,
        mut contenders: Vec<Contender<'a>>,
    ) {
        if !self.is_selected(group, case) {
            return;
        }
        let names: Vec<_> = contenders.iter().map(|(name, _)| *name).collect();
        contenders.extend(baseline);
        let calls: Vec<_> = contenders.iter_mut().map(calls_for_a_round).collect();
        self.measure((group, case), ("ns", ROUNDS), &names, || {
            let each = contenders.iter_mut().zip(&calls);
            let nanos: Vec<_> = each
                .map(|((_, time), calls)| time(*calls).as_nanos() as f64 / *calls as f64)
                .collect();
            let baseline = nanos.get(names.len()).copied().unwrap_or(0.0);
            nanos.iter().map(|nanos| nanos - baseline).collect()
        });
    }
}

fn calls_for_a_round((_, time): &mut Contender) -> u64 {
    let mut calls = 1_024;
    while time(calls) < ROUND {
        calls *= 2;
    }
    calls
}

impl Driver for Paired {
    fn race(&mut self, group: &str, case: &str, contenders: Vec<Contender>) {
        self.race_over(group, case, None, contenders);
    }
}
