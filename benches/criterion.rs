//! The five algorithms and their peers under criterion, for tracking a change to the core.

mod shared;

use criterion::{Criterion, criterion_group, criterion_main};
use shared::{Contender, Driver};

impl Driver for Criterion {
    fn race(&mut self, group: &str, case: &str, contenders: Vec<Contender>) {
        let mut group = self.benchmark_group(format!("{group}/{case}"));
        for (name, mut time) in contenders {
            group.bench_function(name, |bencher| bencher.iter_custom(&mut time));
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(std::time::Duration::from_millis(200))
        .measurement_time(std::time::Duration::from_secs(1))
        .sample_size(20);
    targets = shared::direct::run
}
criterion_main!(benches);
