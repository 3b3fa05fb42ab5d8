//! One-sided operations whose handles, requests and replies are damaged on the way.

use super::*;
use crate::base::fuzz;
use crate::link::region::{HANDLE_BYTES, REMOTE_READ};

const WRITABLE: std::ops::Range<usize> = 64..20_064;
const UNTOUCHED: u8 = 0xa5;

#[test]
fn fuzz_one_sided_messages_and_handles() {
    let (mut rig, local) = (Rig::new(0), Span::leak(&[UNTOUCHED; REGION]));
    let mut statuses = Vec::new();
    rig.memory.append(local);
    fuzz::run(5000, |input| {
        (rig.origin, rig.to, rig.target) = Rig::connect(1 + input.below(4));
        // The target's second region holds the first and all around it, but only for reading.
        let regions = [(rig.memory.take(WRITABLE.end).skip(WRITABLE.start), 0xf), (rig.memory, REMOTE_READ)];
        let handles = regions.map(|(memory, access)| rig.target.register(USER, memory, access, None).encode());
        let mut accepted = 0;
        while !input.is_empty() {
            match input.below(8) {
                0 => _ = rig.poll_origin(),
                1 => _ = rig.target.advance(),
                2 => rig.origin.link.tamper(input),
                3 => rig.target.link.tamper(input),
                step => {
                    let mut handle = input.pick(&handles).to_vec();
                    if step == 4 {
                        input.damage(&mut handle);
                        handle.resize(HANDLE_BYTES, 0);
                    }
                    let Ok(region) = RegionHandle::decode(&handle.try_into().unwrap()) else { continue };
                    let action = input.pick(&[Action::Put, Action::Get, add(1)]);
                    let len = if let Action::Atomic(_) = action { 8 } else { input.pick(&[0, 8, 100, WRITABLE.len()]) };
                    let request = Request {
                        action,
                        local: local.take(WRITABLE.end).skip(WRITABLE.end - len),
                        local_region: None,
                        address: region.base.wrapping_add(input.number().wrapping_mul(8)),
                        region,
                        ordered: input.flag(),
                        completion: rig.completion(accepted),
                    };
                    accepted += usize::from(rig.origin.submit(rig.to, request).is_ok());
                }
            }
        }
        rig.settle();
        // An operation whose reply was lost ends only with its peer.
        rig.origin.fail_peer(0, &Status::PeerLost.into());
        rig.settle();
        let (mut serials, ends): (Vec<_>, Vec<_>) = rig.completed.take().into_iter().unzip();
        serials.sort();
        assert!(serials.into_iter().eq(0..accepted), "each operation completes once");
        for guard in [rig.memory, local].map(|memory| [memory.take(64), memory.skip(WRITABLE.end).take(64)]).concat() {
            assert_eq!(guard.to_vec(), [UNTOUCHED; 64]);
        }
        ends.into_iter().for_each(|end| statuses.extend((!statuses.contains(&end)).then_some(end)));
    });
    assert!(
        [Status::Ok, Status::Protocol, Status::OutOfRange].iter().all(|end| statuses.contains(end)),
        "{statuses:?}"
    );
}
