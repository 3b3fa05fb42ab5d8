//! Open MPI's datatypes and operations, as `window` takes them.

use super::Outcome;
use crate::base::error::Result;
use crate::base::span::Span;
use crate::ompi::layout::Datatype;
use crate::ompi::layout::osc::{DATATYPE_NUMBER_OFFSET, MPI_ERR_OP, MPI_ERR_TYPE, OP_FUNCTIONS_OFFSET};
use crate::ompi::mtl::{Entries, Library};
use crate::ompi::symbols::Symbols;
use crate::window::{Element, Kind, Op, Reduction, Shape, Walk};
use once_cell::sync::OnceCell;
use std::ffi::{CStr, CString, c_int, c_void};

/// The predefined types by the ends of their symbols. One that this Open MPI lacks is left out.
const TYPES: [(Kind, &str); 5] = [
    (
        Kind::Signed,
        "int8_t int16_t int32_t int64_t char signed_char short int long long_long_int aint integer integer1 integer2 integer4 integer8 logical logical1 logical2 logical4 logical8",
    ),
    (
        Kind::Unsigned,
        "uint8_t uint16_t uint32_t uint64_t byte unsigned_char unsigned_short unsigned unsigned_long unsigned_long_long c_bool cxx_bool",
    ),
    (Kind::Float, "float double real dblprec real4 real8"),
    (Kind::Complex, "c_float_complex c_double_complex cxx_cplex cxx_dblcplex cplex dblcplex complex8 complex16"),
    (
        Kind::Foreign,
        "count offset wchar character packed integer16 short_float long_double real2 real16 complex4 complex32 ldblcplex \
                     c_short_float_complex c_long_double_complex cxx_sfltcplex cxx_ldblcplex float_int double_int longdbl_int \
                     long_int short_int 2int 2integer 2real 2dblprec 2cplex 2dblcplex",
    ),
];

/// The commonest come first.
const OPS: [(Op, &CStr); 14] = [
    (Op::Sum, c"ompi_mpi_op_sum"),
    (Op::Replace, c"ompi_mpi_op_replace"),
    (Op::None, c"ompi_mpi_op_no_op"),
    (Op::Max, c"ompi_mpi_op_max"),
    (Op::Min, c"ompi_mpi_op_min"),
    (Op::Product, c"ompi_mpi_op_prod"),
    (Op::And, c"ompi_mpi_op_band"),
    (Op::Or, c"ompi_mpi_op_bor"),
    (Op::Xor, c"ompi_mpi_op_bxor"),
    (Op::LogicalAnd, c"ompi_mpi_op_land"),
    (Op::LogicalOr, c"ompi_mpi_op_lor"),
    (Op::LogicalXor, c"ompi_mpi_op_lxor"),
    (Op::MinAndPlace, c"ompi_mpi_op_minloc"),
    (Op::MaxAndPlace, c"ompi_mpi_op_maxloc"),
];

/// The arguments by which an MPI call names a buffer.
#[derive(Clone, Copy)]
pub struct Typed {
    pub start: *const u8,
    pub count: c_int,
    pub datatype: *const Datatype,
}

pub struct Types {
    /// By Open MPI's number.
    elements: [Option<(Element, *const Datatype)>; 256],
    ops: [*const c_void; OPS.len()],
    /// For each predefined type's number, its place among an operation's functions, or -1.
    function_places: *const c_int,
    basic_datatypes: *const *const Datatype,
    sole_element: unsafe extern "C" fn(*const Datatype) -> *const Datatype,
    /// It only runs the operation's own function, so any thread may call it for a built-in one.
    reduce: unsafe extern "C" fn(*const u8, *mut u8, usize, *const Datatype, *const c_void, *mut c_void) -> c_int,
}

// SAFETY: the pointers are to Open MPI's functions and to globals that do not change.
unsafe impl Send for Types {}
// SAFETY: as above.
unsafe impl Sync for Types {}

static TYPES_OF_THE_HOST: OnceCell<Result<Types>> = OnceCell::new();

/// # Safety
/// The datatype must be a predefined one.
#[inline(always)]
unsafe fn number_of(datatype: *const Datatype) -> u8 {
    // SAFETY: the caller's promise.
    unsafe { datatype.byte_add(DATATYPE_NUMBER_OFFSET).cast::<u8>().read() }
}

impl Types {
    pub fn get(library: &Library) -> Result<&'static Self> {
        TYPES_OF_THE_HOST.get_or_init(|| Self::find(library)).as_ref().map_err(Clone::clone)
    }

    fn find(library: &Library) -> Result<Self> {
        let (symbols, mut elements, mut ops) = (Symbols::open(), [None; 256], [std::ptr::null(); OPS.len()]);
        // SAFETY: each type is that of its symbol in both series.
        unsafe {
            for (kind, name) in TYPES.iter().flat_map(|(kind, names)| names.split(' ').map(|name| (*kind, name))) {
                let symbol = CString::new(format!("ompi_mpi_{name}")).expect("no NUL");
                let Ok(datatype) = symbols.find::<*const Datatype>(&symbol) else { continue };
                let (size @ 1.., number) = ((*datatype).size as u8, number_of(datatype)) else { continue };
                // A Fortran compiler may have been told to widen its types.
                let is_native = Reduction { op: Op::Sum, element: Element { kind, size, number } }.kernel().is_some();
                let kind = if is_native { kind } else { Kind::Foreign };
                elements[usize::from(number)].get_or_insert((Element { kind, size, number }, datatype));
            }
            for (op, (_, name)) in ops.iter_mut().zip(OPS) {
                *op = symbols.find(name)?;
            }
            Ok(Self {
                elements,
                ops,
                function_places: symbols.find(c"ompi_op_ddt_map")?,
                basic_datatypes: library.basic_datatypes,
                sole_element: symbols.find(c"ompi_datatype_get_single_predefined_type_from_args")?,
                reduce: symbols.find(c"mca_coll_base_reduce_local")?,
            })
        }
    }

    /// # Safety
    /// The datatype must be alive.
    #[inline(always)]
    pub unsafe fn reduction(&self, op: *const c_void, datatype: *const Datatype) -> Outcome<Reduction> {
        let (op, _) = OPS[self.ops.iter().position(|&each| each == op).ok_or(MPI_ERR_OP)?];
        // SAFETY: the caller's promise. The function gives a predefined type, or NULL if there are several.
        let element = unsafe {
            let sole = if (*datatype).is_derived() { (self.sole_element)(datatype) } else { datatype };
            (!sole.is_null()).then(|| self.elements[usize::from(number_of(sole))]).flatten()
        };
        match (element, op) {
            (Some((element, _)), Op::Replace | Op::None) => Ok(Reduction { op, element }),
            (Some((element, _)), _) => {
                let reduction = Reduction { op, element };
                (element.kind != Kind::Foreign || self.foreign(reduction).is_some())
                    .then_some(reduction)
                    .ok_or(MPI_ERR_OP)
            }
            (None, Op::Replace | Op::None) => Ok(Reduction { op, element: Element::BYTE }),
            (None, _) => Err(MPI_ERR_TYPE),
        }
    }

    /// Open MPI's datatype and operation, if it has a function for the two. MPI_Fetch_and_op does not check that.
    #[inline(never)]
    fn foreign(&self, Reduction { op, element }: Reduction) -> Option<(*const Datatype, *const c_void)> {
        let (_, datatype) = self.elements[usize::from(element.number)].filter(|(known, _)| *known == element)?;
        let op = self.ops[OPS.iter().position(|&(each, _)| each == op)?];
        // SAFETY: the map has an entry for each predefined type, and a built-in operation a function for each place.
        unsafe {
            let place = usize::try_from(*self.function_places.add(element.number.into())).ok()?;
            (*op.byte_add(OP_FUNCTIONS_OFFSET).cast::<usize>().add(place) != 0).then_some((datatype, op))
        }
    }

    /// The bytes from a buffer's start to the shape's origin, and the shape.
    ///
    /// # Safety
    /// The datatype must be alive and committed.
    #[inline(always)]
    pub unsafe fn shape(&self, count: usize, datatype: *const Datatype) -> Outcome<(isize, Shape)> {
        #[inline(never)]
        unsafe fn scattered(types: &Types, count: usize, datatype: *const Datatype) -> Outcome<(isize, Shape)> {
            // SAFETY: the caller's promise, and Open MPI's loops nest.
            let shape = unsafe {
                let extent = (*datatype).upper_bound - (*datatype).lower_bound;
                Shape::of(&Entries::of(datatype, types.basic_datatypes), count, extent)
            };
            shape.filter(|shape| shape.hull().is_some()).map(|shape| (0, shape)).ok_or(MPI_ERR_TYPE)
        }
        // SAFETY: the caller's promise.
        unsafe {
            let len = (*datatype).size.checked_mul(count).ok_or(MPI_ERR_TYPE)?;
            match len == 0 || (*datatype).is_flat(count) {
                true => Ok(((*datatype).true_lower_bound, Shape::Flat(len))),
                false => scattered(self, count, datatype),
            }
        }
    }

    /// # Safety
    /// The arguments must be those of an MPI call, and the walk is not used after that has completed.
    #[inline(always)]
    pub unsafe fn walk(&self, Typed { start, count, datatype }: Typed) -> Outcome<Walk> {
        // SAFETY: the caller's promise.
        unsafe {
            let (skipped, shape) = self.shape(count as usize, datatype)?;
            Ok(Walk::new(start.wrapping_offset(skipped), &shape))
        }
    }
}

/// Has Open MPI's own function combine the elements, in aligned copies that have the type's padding.
pub fn combine_foreign(reduction: Reduction, mut operands: Span, mut elements: Span) {
    const BATCH: usize = 64;
    /// It holds an element of any predefined type.
    type Largest = [u128; 4];
    let Some(Ok(types)) = TYPES_OF_THE_HOST.get() else { return };
    // Only a peer that breaks the protocol asks for a pairing that has no function.
    let Some((datatype, op)) = types.foreign(reduction) else { return };
    let (size, mut copies) = (usize::from(reduction.element.size), [[Largest::default(); BATCH]; 2]);
    let [from, to] = copies.each_mut().map(|copy| copy.as_mut_ptr().cast::<u8>());
    while let count @ 1.. = BATCH.min(elements.len() / size) {
        // SAFETY: each copy holds a batch, and outlives its walks. The operation has a function for the type.
        unsafe {
            let walk = |start| types.walk(Typed { start, count: count as c_int, datatype }).expect("it is predefined");
            walk(from).unpack(operands.take(count * size));
            walk(to).unpack(elements.take(count * size));
            (types.reduce)(from, to, count, datatype, op, std::ptr::null_mut());
            walk(to).pack(elements.take(count * size));
        }
        (operands, elements) = (operands.skip(count * size), elements.skip(count * size));
    }
}
