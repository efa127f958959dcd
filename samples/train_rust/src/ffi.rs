//! The part of stepkeep.h that this sample uses.

use std::ffi::{c_char, c_void};

/// The header's opaque types.
pub type Error = c_void;
pub type Checkpointer = c_void;
pub type State = c_void;
pub type Saved = c_void;

pub const ROLE_OTHER: i32 = 0;
pub const ROLE_PARAMETER: i32 = 1;
pub const ROLE_OPTIMIZER_STATE: i32 = 4;

pub const CPU: Device = Device { kind: 1, id: 0 };
pub const F32: DataType = DataType { code: 2, bits: 32, lanes: 1 };
pub const U64: DataType = DataType { code: 1, bits: 64, lanes: 1 };

#[repr(C)]
pub struct Device {
    kind: i32,
    id: i32,
}

#[repr(C)]
pub struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

/// DLPack's `DLTensor`.
#[repr(C)]
pub struct View {
    pub data: *mut c_void,
    pub device: Device,
    pub ndim: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
pub struct Tensor {
    pub struct_size: usize,
    pub name: *const c_char,
    pub view: View,
    pub role: i32,
    pub stream: *mut c_void,
    pub owner: *mut c_void,
    pub release: Option<unsafe extern "C" fn(*mut c_void)>,
    pub read: Option<unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> *mut Error>,
    pub write: Option<unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> *mut Error>,
    pub has_changed: Option<unsafe extern "C" fn(*mut c_void) -> bool>,
    pub whole: *const i64,
    pub offset: *const i64,
}

pub type Capture = unsafe extern "C" fn(*mut c_void, *mut State) -> *mut Error;

#[repr(C)]
pub struct Item {
    pub struct_size: usize,
    pub user: *mut c_void,
    pub capture: Capture,
    pub check: Option<unsafe extern "C" fn(*mut c_void, *const Saved, *mut State) -> *mut Error>,
    pub apply: Option<unsafe extern "C" fn(*mut c_void, *const Saved) -> *mut Error>,
    pub contract: *const c_char,
    pub sharing: i32,
}

#[repr(C)]
pub struct Start {
    pub struct_size: usize,
    pub step: i64,
    pub epoch: i64,
    pub path: *const c_char,
    pub progress: *const c_char,
    pub metadata: *const c_char,
    pub left_behind: *const c_char,
}

extern "C" {
    pub fn stepkeep_error_message(error: *const Error) -> *const c_char;
    pub fn stepkeep_error_destroy(error: *mut Error);
    pub fn stepkeep_state_add(state: *mut State, tensor: *const Tensor) -> *mut Error;
    pub fn stepkeep_create(
        file: *const c_char,
        settings: *const c_char,
        out: *mut *mut Checkpointer,
    ) -> *mut Error;
    pub fn stepkeep_destroy(checkpoints: *mut Checkpointer);
    pub fn stepkeep_track(
        checkpoints: *mut Checkpointer,
        name: *const c_char,
        item: *const Item,
    ) -> *mut Error;
    pub fn stepkeep_on_train_begin(checkpoints: *mut Checkpointer, start: *mut Start)
        -> *mut Error;
    pub fn stepkeep_on_step_end(
        checkpoints: *mut Checkpointer,
        step: i64,
        stop: *mut bool,
    ) -> *mut Error;
    pub fn stepkeep_on_train_end(checkpoints: *mut Checkpointer) -> *mut Error;
}
