//! Status codes, and errors that add the cause in words.

use std::ffi::CStr;

/// How a call or an operation ended. The numbers are part of the C ABI and of the wire format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(i32)]
pub enum Status {
    #[default]
    Ok = 0,
    Invalid = -1,
    Busy = -2,
    NoMemory = -3,
    TooLarge = -4,
    BadAddress = -5,
    Unreachable = -6,
    PeerLost = -7,
    OutOfRange = -8,
    Access = -9,
    Setting = -10,
    System = -11,
    Protocol = -12,
    NoReceiver = -13,
    InCallback = -14,
    TimedOut = -15,
    Internal = -16,
    Truncated = -17,
    Cancelled = -18,
}

const TEXTS: [(Status, &CStr); 19] = [
    (Status::Ok, c"success"),
    (Status::Invalid, c"invalid argument"),
    (Status::Busy, c"no room at the moment; nothing was sent"),
    (Status::NoMemory, c"not enough memory"),
    (Status::TooLarge, c"larger than the limit"),
    (Status::BadAddress, c"not a whole ferrule address of this version"),
    (Status::Unreachable, c"no link reaches the peer"),
    (Status::PeerLost, c"the peer has died or closed"),
    (Status::OutOfRange, c"outside the registered memory, or the registration has ended"),
    (Status::Access, c"the registration does not allow this access"),
    (Status::Setting, c"bad setting"),
    (Status::System, c"the operating system refused"),
    (Status::Protocol, c"the peer broke the protocol"),
    (Status::NoReceiver, c"a fragment came for a tag with no receive callback"),
    (Status::InCallback, c"not allowed inside a callback"),
    (Status::TimedOut, c"the peer did not take the data in time"),
    (Status::Internal, c"internal error in ferrule"),
    (Status::Truncated, c"the message was longer than the buffer"),
    (Status::Cancelled, c"the receive was cancelled"),
];

impl Status {
    #[inline]
    pub fn from_code(code: i32) -> Option<Self> {
        TEXTS.get(code.unsigned_abs() as usize).map(|&(status, _)| status).filter(|&status| status as i32 == code)
    }

    pub fn text(self) -> &'static CStr {
        TEXTS[(self as i32).unsigned_abs() as usize].1
    }

    #[cold]
    pub fn because(self, cause: impl ToString) -> Error {
        Error(Box::new(Cause { status: self, text: cause.to_string(), is_orderly: false }))
    }
}

/// A status with its cause in words. It is boxed, so that a `Result` on the hot path fits a register.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.text)]
pub struct Error(Box<Cause>);

#[derive(Clone, Debug)]
struct Cause {
    status: Status,
    text: String,
    is_orderly: bool,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn status(&self) -> Status {
        self.0.status
    }

    pub fn peer_finalized() -> Self {
        Self(Box::new(Cause { status: Status::PeerLost, text: "it has finalized".into(), is_orderly: true }))
    }

    /// Whether the error began as `peer_finalized`, whatever context has been added since.
    pub fn is_orderly_loss(&self) -> bool {
        self.0.is_orderly
    }

    /// Describes a failed system call. `doing` completes the sentence "cannot ...".
    #[cold]
    pub fn system(doing: &str, errno: rustix::io::Errno) -> Self {
        use rustix::io::Errno;
        match errno {
            Errno::NOMEM | Errno::NOSPC | Errno::NOBUFS => Status::NoMemory.because(format!("cannot {doing}: {errno}")),
            Errno::MFILE => Status::System.because(format!("cannot {doing}: {errno}; raise `ulimit -n`")),
            _ => Status::System.because(format!("cannot {doing}: {errno}")),
        }
    }

    #[cold]
    pub fn within(&self, context: impl std::fmt::Display) -> Self {
        Self(Box::new(Cause { text: format!("{context}: {self}"), ..*self.0 }))
    }
}

impl From<Status> for Error {
    #[cold]
    fn from(status: Status) -> Self {
        status.because(status.text().to_string_lossy())
    }
}

/// Writes one line to standard error in one call, so that the lines of many ranks do not mix.
pub fn tell_user(line: impl std::fmt::Display) {
    use std::io::Write;
    // With standard error closed there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("ferrule: {line}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_status_finds_its_own_text_and_code() {
        for (status, text) in TEXTS {
            assert_eq!(status.text(), text);
            assert_eq!(Status::from_code(status as i32), Some(status));
        }
        assert_eq!(Status::from_code(1), None);
    }

    #[test]
    fn an_orderly_loss_is_known_by_its_origin_and_not_its_text() {
        let orderly = Error::peer_finalized().within("lost a peer");
        assert!(orderly.is_orderly_loss() && !Status::PeerLost.because(&orderly).is_orderly_loss());
    }
}
