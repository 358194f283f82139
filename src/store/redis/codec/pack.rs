//! Params and operations as the script reads them. Numbers are little-endian, and doubles where they may be large.

use bytes::BufMut;

use crate::{
    algorithm::{Action, AppliedQuota, Issued, Kind, Known, Operation, Params, Snapshot},
    clock::SECOND,
    store::charge::Receipt,
};

fn put_name(batch: &mut Vec<u8>, name: &str) {
    batch.put_slice(name.as_bytes());
    batch.put_u8(0);
}

fn put_doubles(batch: &mut Vec<u8>, numbers: &[u64]) {
    numbers.iter().for_each(|&number| batch.put_f64_le(number as f64));
}

/// `now` is about the server's time, in microseconds. The script knows no calendar, so it is given the starts
/// of the windows around that time, and picks among them by its own clock.
pub(super) fn put_params(batch: &mut Vec<u8>, params: &Params, now: impl FnOnce() -> u64) {
    let (module, kind) = match params.kind {
        Kind::Token => ("bucket", "token"),
        Kind::Leaky => ("bucket", "leaky"),
        Kind::Fixed => ("window", "fixed"),
        Kind::Sliding => ("window", "sliding"),
        Kind::Log => ("log", "log"),
        // Breakers never leave their node.
        Kind::Slots | Kind::Breaker => ("slots", "slots"),
    };
    let first_block: &[u64] = if params.block_for > 0 { &[params.block_for] } else { &[] };
    let repeats = params.repeats.lengths();
    let starts = params.calendar().map(|it| it.starts(params.width(), now(), [-2, -1, 0, 1, 2, 3]));
    let starts = starts.as_ref().map_or(&[][..], |starts| starts);

    put_name(batch, module);
    put_name(batch, kind);
    put_doubles(batch, &[params.burst, params.interval, params.period, params.warm_up]);
    let AppliedQuota { burst, overage, calendar } = AppliedQuota::of(params);
    put_doubles(batch, &[burst, overage, calendar, params.keep_for()]);
    let flags = [
        params.counts_responses,
        params.several_periods,
        params.calendar.is_anchored(),
        params.keeps_ledger,
        params.is_billed(),
    ];
    batch.put_slice(&[
        flags.into_iter().rev().fold(0, |all, flag| all << 1 | u8::from(flag)),
        (first_block.len() + repeats.len()) as u8,
        starts.len() as u8,
    ]);
    [first_block, repeats, starts].into_iter().for_each(|numbers| put_doubles(batch, numbers));
}

/// What few operations have. An offset leads from the key's index in the call to another key's, and is 0 for one
/// that is not named.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Rare {
    pub companion: i16,
    pub receipt: Option<(i16, Receipt)>,
    /// The offset of the key under each algorithm, if they are to be looked for.
    pub others: Option<[i16; 5]>,
    /// The key's text, if that is to be kept beside a block.
    pub text: Vec<u8>,
    /// The key's name, if its ledger may lack that.
    pub name: Box<[u64]>,
    pub known: Option<Box<Known>>,
}

/// All of an operation but its params.
pub(super) fn put_operation(batch: &mut Vec<u8>, operation: &Operation, rare: Option<&Rare>) {
    let issued = |issued: Issued, time| [issued.serial, issued.is_late.into(), time];
    let (name, arguments): (_, &[u64]) = match operation.action {
        Action::Take => ("take", &[]),
        Action::Probe => ("probe", &[]),
        Action::Peek | Action::Report(..) => ("peek", &[]),
        Action::Force => ("force", &[]),
        Action::Backdate(past) => ("backdate", &[past.age, past.at, past.lineage]),
        Action::Refund(ticket) => ("refund", &[0, ticket.at, ticket.lineage, ticket.position]),
        Action::Uncharge(past) => ("uncharge", &[past.age, past.at, past.lineage]),
        Action::Confirm => ("confirm", &[]),
        Action::Reset(at) => ("reset", &issued(at, 0)),
        Action::Block(time, at) => ("block", &issued(at, time)),
        Action::Unblock(at) => ("unblock", &issued(at, 0)),
        Action::Grant => ("grant", &[]),
        Action::Merge => (
            "merge",
            &known_numbers(rare.and_then(|it| it.known.as_deref()).unwrap_or(&Known::default())),
        ),
        Action::Notify(claim) => ("notify", &[claim.width, claim.end, claim.share]),
        Action::Lease(life) => ("lease", &[life]),
        Action::Renew(ticket) => ("renew", &[ticket.position]),
        Action::Hold(ticket) => ("hold", &[ticket.position]),
    };
    put_name(batch, name);
    batch.put_u8(operation.keeps_longer_period().into());
    put_doubles(batch, &[operation.cost, operation.need, operation.max_wait]);
    batch.put_u8(rare.is_some().into());
    let Some(Rare { companion, receipt, others, text, name, known }) = rare else { return };

    let (offset, receipt) = receipt.unwrap_or_default();
    [*companion, offset].into_iter().for_each(|offset| batch.put_i16_le(offset));
    put_doubles(batch, &[receipt.number, receipt.previous]);
    put_name(batch, itoa::Buffer::new().format(receipt.keep_for.div_ceil(SECOND)));
    batch.put_u8(others.map_or(0, |others| 2 * others.len() as u8));
    others.iter().flatten().for_each(|&offset| batch.put_i16_le(offset));
    batch.put_u16_le(text.len() as u16);
    batch.put_slice(text);
    batch.put_u16_le(8 * name.len() as u16);
    put_doubles(batch, name);
    let mut ledger = Vec::new();
    let known_ledger = known.as_ref().and_then(|known| known.snapshot.ledger.as_ref());
    known_ledger.inspect(|it| it.write(|number| ledger.put_f64_le(number as f64)));
    batch.put_u32_le(ledger.len() as u32);
    batch.put_slice(&ledger);
    batch.put_u8(arguments.len() as u8);
    put_doubles(batch, arguments);
}

/// In the order in which `Merge.gather` reads them.
fn known_numbers(Known { snapshot, charges: [older, newer], .. }: &Known) -> Vec<u64> {
    let Snapshot { at, blocked_for, grant, grant_for, pending, blocks, lifted, seen, .. } =
        *snapshot;
    let key = [at, blocked_for, grant, grant_for, pending, blocks, lifted, seen];
    [&key[..], &[older.cost, older.age, newer.cost, newer.age]].concat()
}
