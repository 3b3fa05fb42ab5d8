//! Fuzz targets are tests whose names begin with `fuzz_`. `cargo test` gives each some seeded random inputs, and
//! `make fuzz` builds the same tests with `--cfg fuzzing`, where libFuzzer chooses the inputs by coverage.

/// The bytes from which a target draws all of its choices. Once they have run out, every draw gives zero.
pub struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// At most `len` bytes.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap()
    }

    fn integer(&mut self, len: usize) -> u64 {
        self.bytes(len).iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.integer((bound - 1).max(1).ilog2() as usize / 8 + 1) as usize % bound
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Any number, but mostly a small one, which is likely to name something, or one at which arithmetic overflows.
    pub fn number(&mut self) -> u64 {
        match self.below(8) {
            7 => self.integer(8),
            6 => u64::MAX - self.below(3) as u64,
            5 => (1 << self.below(64)) - self.below(2) as u64,
            _ => self.below(3) as u64,
        }
    }

    /// Changes a message's length or one of its fields. A target that damages real traffic gets past the first checks
    /// without knowing the format.
    pub fn damage(&mut self, message: &mut Vec<u8>) {
        // Headers are short, so most changes go near the front.
        let reach = self.pick(&[16, 32, 64, 128, 192, usize::MAX]).min(message.len());
        let (at, width) = (self.below(reach + 1), self.pick(&[1, 2, 4, 8]));
        let start = if self.flag() { at } else { at / width * width };
        let field = start..message.len().min(start + width);
        let value = match self.below(8) {
            7 => return message.truncate(at),
            6 => return message.extend(self.bytes(width * width)),
            4 | 5 => Input(&message[field.clone()]).integer(8).wrapping_add(self.below(17) as u64).wrapping_sub(8),
            3 => self.integer(width),
            _ => self.number(),
        };
        message[field.clone()].copy_from_slice(&value.to_le_bytes()[..field.len()]);
    }
}

/// Runs the target on so many seeded inputs, and returns. `FERRULE_FUZZ_INPUT` names a file to run first.
#[cfg(not(fuzzing))]
pub fn run(cases: u64, mut target: impl FnMut(&mut Input<'_>)) {
    if let Some(path) = std::env::var_os("FERRULE_FUZZ_INPUT") {
        target(&mut Input(&std::fs::read(path).unwrap()));
    }
    for seed in 0..cases {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = vec![0; random.usize(..600)];
        random.fill(&mut bytes);
        target(&mut Input(&bytes));
    }
}

/// Hands the target to libFuzzer, with the arguments in `FERRULE_FUZZ_ARGUMENTS`. libFuzzer ends the process.
#[cfg(fuzzing)]
#[allow(unsafe_code)]
pub fn run<F: FnMut(&mut Input<'_>)>(_cases: u64, mut target: F) {
    use std::ffi::{CString, c_char, c_int, c_void};
    use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
    type Callback = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: &mut c_int, arguments: &mut *const *mut c_char, callback: Callback) -> c_int;
    }
    static TARGET: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn call<F: FnMut(&mut Input<'_>)>(bytes: *const u8, len: usize) -> c_int {
        // SAFETY: libFuzzer calls this only within `run`, on its thread, and with `len` bytes that are never NULL.
        unsafe { (*TARGET.load(Relaxed).cast::<F>())(&mut Input(std::slice::from_raw_parts(bytes, len))) };
        0
    }
    // A panic counts even if the code under test would catch it, or it is on another thread.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort()
    }));
    TARGET.store((&raw mut target).cast(), Relaxed);
    let words = shlex::split(&format!("fuzz {}", std::env::var("FERRULE_FUZZ_ARGUMENTS").unwrap())).unwrap();
    let arguments: Vec<_> = words.into_iter().map(|word| CString::new(word).unwrap().into_raw()).collect();
    // SAFETY: the arguments are C strings that live for ever, and the target outlives the call.
    unsafe { LLVMFuzzerRunDriver(&mut (arguments.len() as c_int), &mut arguments.as_ptr(), call::<F>) };
}
