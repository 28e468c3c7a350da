//! The method: servers take turns under one load, because a machine's speed drifts within minutes.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::report::{Comparison, Sample, Series, Target};
use crate::rig::Rig;
use crate::servers::Server;

const WARM_UP_SECONDS: u32 = 1;

/// A load generator.
pub(crate) trait Load {
    /// Drives `server`, and fails unless it did the work that was asked of it.
    fn run(&self, rig: &Rig, server: &Server, seconds: u32) -> Result<Outcome>;
}

pub(crate) struct Outcome {
    pub(crate) requests: u64,
    pub(crate) elapsed: Duration,
    pub(crate) p99: Duration,
}

/// Measures `ours` and each of `peers` once a round.
pub(crate) fn compare(
    rig: &Rig,
    work: &str,
    load: &impl Load,
    ours: &Server,
    peers: &[Server],
    target: Target,
) -> Result<Comparison> {
    let series = |server: &Server| Series { name: server.name.clone(), samples: Vec::new() };
    let mut comparison = Comparison {
        work: work.to_owned(),
        ours: series(ours),
        peers: peers.iter().map(series).collect(),
        target,
    };
    let mut turns: Vec<_> =
        peers.iter().zip(&mut comparison.peers).chain([(ours, &mut comparison.ours)]).collect();
    let sample = |server: &Server, seconds| {
        measure(rig, load, server, seconds).with_context(|| format!("{work}: measuring {}", server.name))
    };

    for (server, _) in &turns {
        sample(server, WARM_UP_SECONDS)?;
    }
    for round in 1..=rig.options.rounds {
        for (server, series) in &mut turns {
            let sample = sample(server, rig.options.seconds)?;
            eprintln!("{work}, round {round}: {} {:.2} µs", server.name, sample.cpu_micros);
            series.samples.push(sample);
        }
        // No server always follows the same one.
        turns.reverse();
    }
    Ok(comparison)
}

fn measure(rig: &Rig, load: &impl Load, server: &Server, seconds: u32) -> Result<Sample> {
    let before = server.cpu_time()?;
    let outcome = load.run(rig, server, seconds)?;
    let (cpu, requests) = (server.cpu_time()?.saturating_sub(before), outcome.requests as f64);
    Ok(Sample {
        cpu_micros: cpu.as_secs_f64() * 1e6 / requests,
        per_second: requests / outcome.elapsed.as_secs_f64(),
        p99_millis: Some(outcome.p99.as_secs_f64() * 1e3),
    })
}
