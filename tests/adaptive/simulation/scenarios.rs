//! The workloads. A change of conditions comes after a warm-up, and is measured from
//! `RECOVERY_TIME` after it.

use tidegate::Priority;

use super::{Backend, Phase, Scenario, Stream};

pub const RECOVERY_TIME: f64 = 5.0;

/// The size of a scenario.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub backend: Backend,
    pub worker_count: usize,
    pub warm_up: f64,
    /// The length of the measured interval.
    pub duration: f64,
}

fn create_stream(rate: f64) -> Stream {
    Stream { rate, cost: 1.0, tenants: 0..1, weight: 1, priority: Priority::Normal }
}

impl Setup {
    fn create_steady(self, streams: Vec<Stream>) -> Scenario {
        let Self { backend, worker_count, warm_up, duration } = self;
        let phases = vec![Phase { start: 0.0, worker_count, slowdown: 1.0, load: 1.0 }];
        Scenario { backend, phases, streams, retry_count: 0, measured: warm_up..warm_up + duration }
    }

    /// Applies each of `changes` to the previous phase, a warm-up apart.
    fn create_changing(self, load: f64, changes: &[fn(&mut Phase)]) -> Scenario {
        let mut scenario = self.create_steady(vec![create_stream(load)]);
        for change in changes {
            let mut phase = scenario.last_phase();
            phase.start += self.warm_up;
            change(&mut phase);
            scenario.phases.push(phase);
        }
        let start = scenario.last_phase().start + RECOVERY_TIME;
        Scenario { measured: start..start + self.duration, ..scenario }
    }

    /// 80% load, and a tenth of the requests are instant. The cold start is measured too.
    pub fn create_normal_load(self) -> Scenario {
        let health_checks = Stream { cost: 0.0, tenants: 1..2, ..create_stream(0.8 / 9.0) };
        let scenario = self.create_steady(vec![create_stream(0.8), health_checks]);
        Scenario { measured: 0.0..scenario.measured.end, ..scenario }
    }

    pub fn create_overload(self) -> Scenario {
        self.create_steady(vec![create_stream(3.0)])
    }

    pub fn create_cold_start(self) -> Scenario {
        self.create_changing(3.0, &[])
    }

    /// From 80% load to 5×.
    pub fn create_spike(self) -> Scenario {
        self.create_changing(0.8, &[|phase| phase.load = 5.0 / 0.8])
    }

    pub fn create_spike_end(self) -> Scenario {
        self.create_changing(0.8, &[|phase| phase.load = 5.0 / 0.8, |phase| phase.load = 1.0])
    }

    pub fn create_capacity_loss(self) -> Scenario {
        self.create_changing(1.5, &[|phase| phase.worker_count /= 4])
    }

    pub fn create_capacity_return(self) -> Scenario {
        self.create_changing(
            1.5,
            &[|phase| phase.worker_count /= 4, |phase| phase.worker_count *= 4],
        )
    }

    pub fn create_slowdown(self) -> Scenario {
        self.create_changing(1.5, &[|phase| phase.slowdown = 3.0])
    }

    /// Stream 0 is the highest priority, at 30% of capacity, with requests of `high_cost`.
    pub fn create_priorities(self, high_cost: f64) -> Scenario {
        self.create_steady(vec![
            Stream { priority: Priority::High, cost: high_cost, ..create_stream(0.3 / high_cost) },
            create_stream(1.2),
            Stream { priority: Priority::Low, ..create_stream(1.5) },
        ])
    }

    /// Stream 0 is 50 tenants that total half of capacity. The flood has `flood_tenant_count`.
    pub fn create_flood(self, flood_tenant_count: u64) -> Scenario {
        self.create_steady(vec![
            Stream { tenants: 0..50, ..create_stream(0.5) },
            Stream { tenants: 50..50 + flood_tenant_count, ..create_stream(10.0) },
        ])
    }

    /// Three tenants with weights 1, 2 and 4, each of which could use all of the capacity.
    pub fn create_weights(self, costs: [f64; 3]) -> Scenario {
        let streams = (0..).zip(costs).map(|(index, cost)| Stream {
            cost,
            tenants: index..index + 1,
            weight: 1 << index,
            ..create_stream(1.0 / cost)
        });
        self.create_steady(streams.collect())
    }

    pub fn create_retries(self) -> Scenario {
        Scenario { retry_count: 3, ..self.create_overload() }
    }
}
