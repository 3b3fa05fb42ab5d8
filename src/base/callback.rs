//! A small closure stored inline, so that queueing a completion allocates nothing.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

type Captures<const WORDS: usize> = MaybeUninit<[usize; WORDS]>;

pub struct Callback<Argument, const WORDS: usize> {
    run: unsafe fn(&Captures<WORDS>, &Argument),
    captures: Captures<WORDS>,
}

impl<Argument, const WORDS: usize> Callback<Argument, WORDS> {
    /// # Safety
    /// The closure must be sound to run on any thread that drives the engine, until it is withdrawn or has had its
    /// one call. Hosts promise that of the pointers they hand over.
    #[inline(always)]
    pub unsafe fn new<F: Fn(&Argument) + Copy + 'static>(closure: F) -> Self {
        const { assert!(size_of::<F>() <= size_of::<Captures<WORDS>>() && align_of::<F>() <= align_of::<Captures<WORDS>>()) };

        unsafe fn run<Argument, F: Fn(&Argument), const WORDS: usize>(captures: &Captures<WORDS>, argument: &Argument) {
            // SAFETY: `new` pairs this function with captures that hold an `F`.
            let closure = unsafe { &*captures.as_ptr().cast::<F>() };
            closure(argument);
        }

        let mut captures = Captures::uninit();
        // SAFETY: an `F` fits and is aligned, as asserted above.
        unsafe { captures.as_mut_ptr().cast::<F>().write(closure) };
        Self { run: run::<Argument, F, WORDS>, captures }
    }

    #[inline(always)]
    pub fn call(&self, argument: &Argument) {
        // SAFETY: both fields come from one call of `new`, and `F` is `Copy`.
        unsafe { (self.run)(&self.captures, argument) }
    }
}

impl<Argument, const WORDS: usize> Clone for Callback<Argument, WORDS> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Argument, const WORDS: usize> Copy for Callback<Argument, WORDS> {}
