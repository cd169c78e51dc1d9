// The whole public API.
#pragma once

#include <halfstep/backends.h>
#include <halfstep/checkpoint.h>
#include <halfstep/communicator.h>
#include <halfstep/error.h>
#include <halfstep/loss_scale.h>
#include <halfstep/muon.h>
#include <halfstep/offload.h>
#include <halfstep/ops.h>
#include <halfstep/optimizer.h>
#include <halfstep/options.h>
#include <halfstep/placement.h>
#include <halfstep/replicas.h>
#include <halfstep/report.h>
#include <halfstep/store.h>
#include <halfstep/stragglers.h>
#include <halfstep/tensor.h>
#include <halfstep/zero.h>
