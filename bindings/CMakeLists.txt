# Lays out build/lua: links to the Lua sources, and the FFI declarations, which are made from the public header.
set(modules ${PROJECT_BINARY_DIR}/lua)
file(REMOVE_RECURSE ${modules})
foreach(root IN ITEMS ${PROJECT_SOURCE_DIR}/lua ${PROJECT_SOURCE_DIR}/bindings)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${root} ${root}/*.lua)
  foreach(source IN LISTS sources)
    get_filename_component(folder ${modules}/${source} DIRECTORY)
    file(MAKE_DIRECTORY ${folder})
    file(CREATE_LINK ${root}/${source} ${modules}/${source} COPY_ON_ERROR SYMBOLIC)
  endforeach()
endforeach()

set(header ${PROJECT_SOURCE_DIR}/runtime/include/ddprt.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
file(READ ${header} declarations)
string(REGEX REPLACE ".*visibility push\\(default\\)(.*)#pragma GCC visibility pop.*" "\\1" declarations "${declarations}")
# The FFI returns an enum boxed, and an int as a plain number.
string(REGEX REPLACE "typedef enum ({[^}]*}) ([a-z_]+);" "enum \\1; typedef int \\2;" declarations "${declarations}")
file(WRITE ${modules}/ddprt/ffi/generated.lua
     "return {\n  version = \"${PROJECT_VERSION}\",\n  library = \"../../../libddprt.so\",\n"
     "  declarations = [==[${declarations}]==],\n}\n")
