//! What the kernel and the limits allow: locked memory, single copy, userfaultfd and shared memory.

use super::{Findings, Level};
use crate::base::error::Result;
use crate::base::settings::{Key, Settings};
use crate::base::span::Span;
use crate::command::opened::Opened;
use crate::command::output::bytes;
use crate::command::process::single_copy_works;
use crate::device::proxy::Mode;
use crate::device::verbs::LEAST_PINNED;
use crate::device::verbs::host::has_adapters;
use crate::link::shm::Budget;
use crate::memory::kernel_reports_releases;
use rustix::process::{Resource, geteuid, getrlimit};

/// Half of a limit is for the application's buffers. Below this, ordinary ones no longer fit.
const AMPLE_MEMLOCK: usize = 1 << 30;
const UNLIMITED_MEMLOCK: &str = "echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/memlock.conf  \
    # then log in again; in Docker, --ulimit memlock=-1; under Slurm, LimitMEMLOCK=infinity for slurmd";

pub fn examine(found: &mut Findings, settings: &Settings) {
    if geteuid().is_root() {
        found.note("user", "the kernel allows root more than others, so run this as a user too");
    }
    single_copy(found);
    shared_memory(found, settings);
    // Behind a proxy, a rank pins nothing itself.
    if Mode::read(settings) == Mode::Whole {
        return;
    }
    memlock(found);
    if kernel_reports_releases() {
        found.ok("userfaultfd", "it works, so the registration cache sees every release of memory");
    } else {
        let text = "it is refused, so the registration cache relies on Open MPI's hooks, \
                    which miss raw system calls and memory that mremap moves over";
        let fix = "sudo sysctl -w vm.unprivileged_userfaultfd=1  # needs Linux 5.7; in Docker, --cap-add SYS_PTRACE";
        found.add(if has_adapters() { Level::Warning } else { Level::Note }, "userfaultfd", text, Some(fix.into()));
    }
}

fn memlock(found: &mut Findings) {
    // Root's exemption is left out, as jobs will not have it.
    let Some(limit) = getrlimit(Resource::Memlock).current.map(|bytes| bytes as usize) else {
        return found.ok("memlock", "unlimited");
    };
    let (level, meaning) = match limit {
        AMPLE_MEMLOCK.. => return found.ok("memlock", bytes(limit as u64)),
        LEAST_PINNED.. if has_adapters() => {
            (Level::Warning, format!("buffers over {} are copied", bytes(limit as u64 / 2)))
        }
        LEAST_PINNED.. => (Level::Note, "it matters only with an adapter".into()),
        _ => (
            if has_adapters() { Level::Problem } else { Level::Warning },
            format!("RDMA needs {}", bytes(LEAST_PINNED as u64)),
        ),
    };
    let may_raise = getrlimit(Resource::Memlock).maximum.is_none();
    let fix = if may_raise { "ulimit -l unlimited" } else { UNLIMITED_MEMLOCK };
    found.add(level, "memlock", format!("`ulimit -l` is {}: {meaning}", bytes(limit as u64)), Some(fix.into()));
}

fn single_copy(found: &mut Findings) {
    if single_copy_works() {
        return found.ok("single copy", "put and get may copy straight between processes");
    }
    let is_yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").is_ok_and(|scope| scope.trim() != "0");
    let fix = if is_yama { "sudo sysctl -w kernel.yama.ptrace_scope=0" } else { "docker run --cap-add SYS_PTRACE ..." };
    found.warning("single copy", "the kernel refuses it, so put and get on this host need their target's CPU", fix);
}

/// What the host or this control group has left.
fn available_memory() -> Option<u64> {
    let read = |path: &str| std::fs::read_to_string(path).ok();
    let meminfo = read("/proc/meminfo")?;
    let kib = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.split_whitespace().next()?;
    let in_group = || {
        let groups = read("/proc/self/cgroup")?;
        let group = groups.lines().find_map(|line| line.strip_prefix("0::"))?;
        let number = |name| read(&format!("/sys/fs/cgroup{group}/memory.{name}"))?.trim().parse::<u64>().ok();
        Some(number("max")?.saturating_sub(number("current")?))
    };
    Some((kib.parse::<u64>().ok()? << 10).min(in_group().unwrap_or(u64::MAX)))
}

fn shared_memory(found: &mut Findings, settings: &Settings) {
    const TOPIC: &str = "shared memory";
    let send_to_self = || -> Result<bool> {
        let mut settings = settings.clone();
        settings.set(Key::Rdma, "rdma", "off")?;
        let Opened { engine, .. } = &Opened::new(settings)?;
        engine.set_error_handler(crate::transport::User(1), Some(std::sync::Arc::new(|_, _| ())));
        let own = engine.add_peer(&engine.address)?;
        engine.send_now(own, 0, 0, false, |_: Span| ())
    };
    if let Err(error) = send_to_self() {
        return found.problem(TOPIC, error, "ulimit -f unlimited -n 4096  # in a container, allow memfd_create");
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    let (needed, available) = (cores * Budget::DEFAULT.bytes_with(cores), available_memory());
    let text = format!(
        "{} is available; {cores} ranks that all talk take at most {}, none of it in /dev/shm",
        available.map_or("an unknown amount".into(), bytes),
        bytes(needed)
    );
    match available.is_some_and(|available| available < needed) {
        true => found.warning(TOPIC, text, "ps -eo rss,pid,comm --sort=-rss | head  # or raise the job's memory limit"),
        false => found.ok(TOPIC, text),
    }
}
