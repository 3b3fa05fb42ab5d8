//! A rank's trials of what ferrule assumes of real adapters and switches.

use super::echo::{MARK_STEP, VERIFY};
use super::trial::{LARGEST, Setup, Trial, pattern};
use crate::base::error::{Result, tell_user};
use crate::base::settings::Key;
use crate::command::orders::{Assumption, Verdict};
use crate::command::output::figure;
use crate::device::port::Protocol;
use crate::device::verbs::host::attribute;
use crate::transport::Action;
use std::time::{Duration, Instant};

/// How long a trial repeats its step.
const LOAD_TIME: Duration = Duration::from_secs(1);
const LONGEST_RING_MESSAGE: usize = 2000;
const MESSAGES_IN_FLIGHT: usize = 16;
const WRITES_IN_FLIGHT: usize = 8;
const CONNECTIONS_TIMED: usize = 3;
/// docs/guarantees.md promises that traffic resumes within this time.
const LONGEST_FAILOVER: Duration = Duration::from_secs(5);
/// A sender's counts of packets that it was told were missing, or that timed out, in mlx5, bnxt_re and Soft-RoCE.
const LOSS_COUNTERS: [&str; 6] = [
    "packet_seq_err",
    "local_ack_timeout_err",
    "seq_err_naks_rcvd",
    "to_retransmits",
    "rcvd_seq_err",
    "completer_retry_err",
];

type Outcome = Result<(Verdict, String)>;

pub fn try_assumption(name: Assumption, setup: Setup) -> (Verdict, String) {
    let outcome = match name {
        Assumption::RingOrder => setup.run(ring_order),
        Assumption::PutVisibility => setup.run(put_visibility),
        Assumption::PathMtu => path_mtu(setup),
        Assumption::LosslessClass => setup.run(lossless_class),
        Assumption::FailoverTime => {
            // The connection needs time to be mended, even if the cable is pulled at the last moment.
            let wait = Duration::from_secs(setup.seconds);
            Setup { seconds: setup.seconds + 60, ..setup }.run(|trial| failover_time(trial, wait))
        }
        Assumption::ConnectionRate => connection_rate(&setup),
    };
    outcome.unwrap_or_else(|error| (Verdict::Failed, error.to_string()))
}

/// Repeats a step for `LOAD_TIME`, and at least `fewest` times. Returns how often.
fn repeat(fewest: usize, mut step: impl FnMut(usize) -> Result<()>) -> Result<usize> {
    let (began, mut count) = (Instant::now(), 0);
    while count < fewest || began.elapsed() < LOAD_TIME {
        step(count)?;
        count += 1;
    }
    Ok(count)
}

/// Records of changing lengths overwrite one another on every lap, so one that is taken before all of it has landed,
/// or that a late write spoils, comes back changed or never.
fn ring_order(trial: &Trial<'_>) -> Outcome {
    repeat(16, |round| {
        let mut serials = round * MESSAGES_IN_FLIGHT..(round + 1) * MESSAGES_IN_FLIGHT;
        serials.try_for_each(|serial| trial.echo(pattern(serial * 397 % LONGEST_RING_MESSAGE, serial)))?;
        trial.settle()
    })?;
    Ok(match trial.counter(c"ring_fragments") {
        0 => (Verdict::Untried, "no message went through an eager ring; see max_eager_rdma".into()),
        count => (Verdict::Held, format!("{count} records written to an eager ring arrived whole and in order")),
    })
}

/// The target's processor looks at the memory as soon as a message says that the put has completed.
fn put_visibility(trial: &Trial<'_>) -> Outcome {
    let (source, mut late) = (trial.source().take(LARGEST), 0);
    let puts = repeat(8, |round| {
        let mark = pattern(8, round);
        (0..LARGEST).step_by(MARK_STEP).for_each(|at| _ = source.skip(at + MARK_STEP - 8).append_bytes(&mark));
        trial.start(Action::Put, source, 0).and_then(|()| trial.settle())?;
        late += usize::from(trial.ask(VERIFY, &mark)? != [1]);
        Ok(())
    })?;
    let text =
        format!("{} of {puts} puts of 1 MiB were in the target's memory when a message announced them", puts - late);
    Ok(match (late, trial.counter(c"rdma_bytes"), trial.counter(c"striped_bytes")) {
        (1.., ..) => (Verdict::Failed, format!("only {text}; set zero_copy=off, and report this")),
        (_, 0, _) => (Verdict::Untried, "the puts travelled as messages; see zero_copy and `ulimit -l`".into()),
        (_, _, 0) => (Verdict::Held, format!("{text}, on one rail")),
        _ => (Verdict::Held, format!("{text}, striped over rails")),
    })
}

/// For a link that is broken: raises the MTU from the smallest until a write or a read fails.
fn path_mtu(mut setup: Setup) -> Outcome {
    for mtu in [256, 512, 1024, 2048, 4096] {
        setup.settings.set(Key::Mtu, "mtu", &mtu.to_string())?;
        match (setup.run(|trial| trial.write_and_read(16 << 10)), mtu / 2) {
            (Ok(()), _) => {}
            (Err(_), ..256) => return Ok((Verdict::Untried, "the link is broken even with the smallest MTU".into())),
            (Err(_), passed) => {
                let fix = format!("raise the switches' MTU, or set mtu={passed}");
                return Ok((Verdict::Failed, format!("packets of {passed} bytes pass, but not those of {mtu}; {fix}")));
            }
        }
    }
    Ok((Verdict::Untried, "the link is broken, though a short trial passes with every MTU".into()))
}

/// Other hosts write to the same target at this time, so that a switch must pause them or drop their packets.
fn lossless_class(trial: &Trial<'_>) -> Outcome {
    let mut ports = trial.engine.rdma_ports()?;
    ports.retain(|port| port.gids[0].protocol != Protocol::Iwarp);
    if ports.is_empty() {
        return Ok((Verdict::Untried, "iWARP runs over TCP, and needs no lossless class".into()));
    }
    let losses = || {
        let names = ports.iter().filter_map(|port| port.name.split_once(':'));
        let paths = names.flat_map(|(adapter, port)| {
            LOSS_COUNTERS.map(|name| (adapter, format!("ports/{port}/hw_counters/{name}")))
        });
        paths.filter_map(|(adapter, path)| attribute(adapter, &path)?.parse::<u64>().ok()).reduce(u64::wrapping_add)
    };
    let before = losses();
    let rounds = repeat(1, |_| {
        (0..WRITES_IN_FLIGHT).try_for_each(|_| trial.submit(Action::Put, trial.source().take(LARGEST), 0, false))?;
        trial.settle()
    })?;
    let written = format!("while {} MiB were written", rounds * WRITES_IN_FLIGHT);
    Ok(match losses().zip(before).map(|(after, before)| after.wrapping_sub(before)) {
        None => {
            (Verdict::Untried, "the driver counts no lost packets; read the switch's counters after this run".into())
        }
        Some(0) => (Verdict::Held, format!("no packet was lost {written}")),
        Some(lost) => {
            let fix = "set traffic_class or service_level to the one that the switches make lossless";
            (Verdict::Warning, format!("the ports counted {lost} losses {written}; {fix}"))
        }
    })
}

/// Plays ping-pong until the connection has broken and been mended, and takes the longest round trip.
fn failover_time(trial: &Trial<'_>, wait: Duration) -> Outcome {
    if !trial.connect()? {
        return Ok((Verdict::Untried, "the peer stayed on datagrams; see max_connections".into()));
    }
    let (host, route) = (&trial.engine.address.host_name, trial.route()?);
    tell_user(format_args!("within {} s, pull the cable at {host} of this route: {route}", wait.as_secs()));
    let (began, mut longest) = (Instant::now(), Duration::ZERO);
    while trial.counter(c"failovers") == 0 {
        let before = Instant::now();
        if before - began > wait {
            return Ok((Verdict::Untried, format!("the route in use did not fail within {} s", wait.as_secs())));
        }
        trial.echo(pattern(8, 0)).and_then(|()| trial.settle())?;
        longest = longest.max(before.elapsed());
    }
    let text =
        format!("traffic stood still for {} s, and went on over {}", figure(longest.as_secs_f64()), trial.route()?);
    Ok(match longest <= LONGEST_FAILOVER {
        true => (Verdict::Held, text),
        false => (Verdict::Warning, format!("{text}; a lower ib_timeout or ib_retry_count shortens that")),
    })
}

/// Each connection is a new engine's first, so its time includes pinning that engine's first buffers.
fn connection_rate(setup: &Setup) -> Outcome {
    let mut times = Vec::new();
    for _ in 0..CONNECTIONS_TIMED {
        let timed = setup.run_unconnected(|trial| {
            let began = Instant::now();
            Ok(trial.connect()?.then(|| began.elapsed()))
        })?;
        let Some(time) = timed else {
            return Ok((Verdict::Untried, "the peer stayed on datagrams; see max_connections".into()));
        };
        times.push(time);
    }
    times.sort();
    let median = times[CONNECTIONS_TIMED / 2].as_secs_f64();
    let [milliseconds, rate] = [median * 1e3, 1.0 / median].map(figure);
    Ok((Verdict::Measured, format!("a new process is connected after {milliseconds} ms, which is {rate} a second")))
}
