//! Where mpirun's options end and the user's program begins.

use std::ffi::OsString;

/// The options of either series that take one value, without their dashes.
const WITH_ONE_VALUE: &str = "add-host add-hostfile am app bind-to c cartofile cf cpu-list cpu-set cpus-per-proc \
    cpus-per-rank debugger default-hostfile display dvm-uri forward-signals gpu-support H hnp host hostfile \
    initial-errhandler launch-agent machinefile map-by max-restarts max-vm-size memory-alloc-kinds N n np npernode \
    npersocket ompi-server output output-filename path personality ppr prefix preload-files pset rank-by rankfile \
    report-events report-pid report-uri rf rtos runtime-options soft stdin stream-buffering timeout tmpdir tune wd wdir \
    with-ft x xml-file xterm";
const WITH_TWO_VALUES: &str = "gmca gomca gpmixmca mca omca pmixmca prtemca";
/// The same for Hydra. Its `-genv` and `-env` take a name and a value, as one word or two.
const OF_HYDRA: &str = "bootstrap bootstrap-exec configfile demux envlist errfile-pattern f genvlist gpus-per-proc grr \
    gtool hosts iface launcher launcher-exec localhost membind nameserver outfile-pattern perhost ppn prepend-pattern rmk \
    s topolib usize";

/// How many of these words make up the option that they begin with. The program gives `None`.
///
/// The value of an option that is not listed looks like the program, so no argument of the program's is taken for an option.
pub fn first_option_len(words: &[OsString]) -> Option<usize> {
    let name = words.first()?.to_str()?.strip_prefix('-')?.trim_start_matches('-');
    let is_among = |list: &str| list.split(' ').any(|each| each == name);
    let values = match words.get(1) {
        Some(next) if is_among("genv env") => 2 - usize::from(next.as_encoded_bytes().contains(&b'=')),
        _ if is_among(WITH_TWO_VALUES) => 2,
        _ => usize::from(is_among(WITH_ONE_VALUE) || is_among(OF_HYDRA)),
    };
    (!name.is_empty()).then_some(words.len().min(1 + values))
}

/// The file that `--app` names.
pub fn appfile(mut words: &[OsString]) -> Option<&OsString> {
    loop {
        match words.split_at(first_option_len(words)?) {
            ([option, file], _) if option == "--app" || option == "-app" => return Some(file),
            (_, rest) => words = rest,
        }
    }
}
